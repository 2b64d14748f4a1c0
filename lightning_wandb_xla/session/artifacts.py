"""Gives the ranks that do not write the run its artifacts. No rank waits for another to make the same call."""

import contextlib
import fcntl
import os
import zlib
from collections.abc import Callable
from typing import Any

import wandb

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.run import options
from lightning_wandb_xla.session import opener
from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.upstream import wandb_service

#: For the look-up. A download takes as long as it does.
DEADLINE = 60.0
_CURE = (
    "Download it in prepare_data, which runs once on each node, with wandb.Api().artifact(name).download(folder), and"
    " read that folder on every rank."
)


def look_up(context: Context, artifact_or_name: Any, type: str | None = None, *_: Any, **__: Any) -> Any:
    """Return what ``run.use_artifact`` would, or else None with a warning. Only the writer records the use."""
    if not isinstance(artifact_or_name, str):
        return artifact_or_name
    if options.mode(context.plan.init) not in ("online", "shared"):
        return _refuse(context, artifact_or_name, "W&B is not online")
    if context.folder.has(notes.NO_ANSWER):  # it has warned, and a second wait would only hold up the other ranks
        return None
    task = deadline.start(lambda: _api(context).artifact(artifact_or_name, type=type))
    if not deadline.wait(task, DEADLINE):
        context.folder.post(notes.NO_ANSWER)
        return _refuse(context, artifact_or_name, f"W&B did not answer it within {DEADLINE:.0f} s")
    if (error := task.exception()) is not None:
        return _refuse(context, artifact_or_name, f"it could not look that up ({error!r})")
    return task.result()


def _api(context: Context) -> Any:
    handle, init = context.handle(wait=True), context.plan.init
    service = handle.service if handle is not None and context.folder.has(notes.RUN) else context.plan.service
    if service is not None:  # or it would start another, and a sibling thread could no longer attach to the run
        with deadline.holding(context.opening, DEADLINE), contextlib.suppress(OSError):
            wandb_service.connect(service)
    where = {name: getattr(handle, name, init.get(name)) for name in ("entity", "project")}
    given = {**where, "base_url": options.setting(init, "base_url")}
    return wandb.Api({name: value for name, value in given.items() if value}, api_key=options.setting(init, "api_key"))


def _refuse(context: Context, name: object, why: str) -> None:
    if context.folder.claim(notes.WARNED.of("artifact")):
        context.once("artifact", f"This rank gets None for the artifact {name!r}, since {why}. {_CURE}")


def download(stock: Callable[[], Any], name: str, folder: Any, type: str | None, is_used: bool | None) -> Any:
    """Do ``download_artifact`` for the caller. The ranks of the writer's host take turns, and share the result."""
    if (context := registry.current()) is None or (core := context.core()) is None or core.world == 1:
        return stock()
    if (run := opener.live_run(context, create=True)) is not None:
        artifact = run.use_artifact(name) if is_used else _api(context).artifact(name, type=type)
    elif not context.folder.has(notes.RUN):
        return _refuse(context, name, "hosts may share a disk, on which they would overwrite each other's files")
    elif (artifact := look_up(context, name, None if is_used else type)) is None:
        return None
    root = None if folder is None else os.fspath(folder)
    note = notes.DOWNLOADED.of(zlib.crc32(ascii([getattr(artifact, "id", name), root, os.getcwd()]).encode()))
    with contextlib.ExitStack() as turn:
        with context.once.trying("take turns at downloading an artifact"):
            fcntl.flock(turn.enter_context((context.folder.path / notes.DOWNLOAD_LOCK).open("a")), fcntl.LOCK_EX)
        # To check the files again would take each rank as long as to read them.
        if run is None and (path := context.folder.read(note)) and os.path.exists(path):
            return path
        context.folder.post(note, path := artifact.download(root=root), keep=False)
        return path
