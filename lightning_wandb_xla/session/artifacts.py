"""Gives the ranks that do not write the run its artifacts. No rank waits for another to make the same call."""

import contextlib
import fcntl
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from lightning_wandb_xla.client import arguments, opening
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.util import nested, threads
from lightning_wandb_xla.util.log import warn
from lightning_wandb_xla.util.timeouts import timeouts

if TYPE_CHECKING:
    from wandb import Artifact

    from lightning_wandb_xla.session.session import Session

_CURE = (
    "Download it in prepare_data, which runs once on each node, with wandb.Api().artifact(name).download(folder), and"
    " read that folder on every rank."
)


def look_up(
    session: "Session", artifact_or_name: "Artifact | str", type: str | None = None, *_: object, **__: object
) -> "Artifact | None":
    """Return what ``run.use_artifact`` would, or else None with a warning. Only the writer records the use."""
    if not isinstance(artifact_or_name, str):
        return artifact_or_name
    why = "W&B is not online"
    # After one wait in vain, a second would only hold up the other ranks.
    if arguments.is_online(session.init) and not session.job.folder.read("artifact-no-answer"):
        task = threads.start_task(lambda: _fetch(session, artifact_or_name, type))
        if not threads.wait(task, timeouts.artifact):
            session.job.folder.write("artifact-no-answer")
            why = f"W&B did not answer it within {timeouts.artifact:.0f} s"
        elif task.exception() is not None:
            why = f"it could not look that up ({task.exception()!r})"
        else:
            return task.result()
    _refuse(session, artifact_or_name, why)
    return None


def _fetch(session: "Session", name: str, type: str | None) -> "Artifact":
    info, address = session.wait_for_info(), session.lifecycle.service
    if info is not None and session.job.main_run.is_on_this_host():
        address = info.service
    return opening.open_api(info, session.init, address).artifact(name, type=type)


def _refuse(session: "Session", name: str, why: str) -> None:
    if session.job.folder.claim("artifact-warned"):
        warn(f"This rank gets None for the artifact {name!r}, since {why}. {_CURE}")


def download(
    stock: Callable[[], str | None],
    name: str,
    root: "str | os.PathLike[str] | None",
    type: str | None,
    is_used: bool | None,
) -> str | None:
    """Do ``download_artifact`` for the caller. The ranks of the writer's host take turns, and share the result."""
    session = registry.current()
    if session is None or session.is_only_rank():
        return stock()
    run, folder = session.live_run(create=True), session.job.folder
    artifact: Artifact | None = None
    if run is not None:
        artifact = run.use_artifact(name) if is_used else _fetch(session, name, type)
    elif session.job.main_run.is_on_this_host():
        artifact = look_up(session, name, None if is_used else type)
    else:
        _refuse(session, name, "hosts may share a disk, on which they would overwrite each other's files")
    if artifact is None:
        return None
    root = root and os.fspath(root)
    file = f"artifact-{nested.checksum([artifact.id, root, os.getcwd()])}"
    with contextlib.ExitStack() as turn:
        with session.warnings.warn_on_error("take turns at downloading an artifact"):
            fcntl.flock(turn.enter_context((folder.path / "artifact-lock").open("a")), fcntl.LOCK_EX)
        path = folder.read(file)
        # To check the files again would take each rank as long as to read them.
        if run is not None or not path or not os.path.exists(path):
            path = artifact.download(root=root)
            folder.write(file, path)
        return path
