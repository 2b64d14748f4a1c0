"""How a session is pickled: as a call of ``restore``, with plain data.

This is a stored format, since a logger lands in checkpoints through ``save_hyperparameters``. So ``restore`` keeps its
name and its place, and reads every version up to ``VERSION``. ``format1`` converts the first.
"""

import copyreg
import os
from typing import Any

from lightning_wandb_xla import rank as ranks
from lightning_wandb_xla.client import arguments
from lightning_wandb_xla.job import folder
from lightning_wandb_xla.job.run_info import RunInfo, RunMetadata
from lightning_wandb_xla.session import join, stage
from lightning_wandb_xla.session.options import LoggerOptions
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.role import Writer
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.stand_in import CallBuffer
from lightning_wandb_xla.util import process, redact

VERSION = 2
#: Once the run exists, other processes get these arguments of ``wandb.init`` from the shared folder.
LARGE_ARGUMENTS = ("config", "notes")

ranks.on_thread_start.append(join.start_thread)


def _reduce(session: Session) -> tuple[Any, ...]:
    lifecycle, info = session.lifecycle, session.info
    init, metadata = session.init, lifecycle.metadata()
    if info is not None:
        init = {name: value for name, value in init.items() if name not in LARGE_ARGUMENTS}
    if lifecycle.is_over or (metadata and session.job.main_run.write("metadata", metadata)):
        metadata = None
    stored = {
        "version": VERSION,
        "key": session.key,
        "process": process.unique_name(os.getpid()),
        "folder": str(session.job.folder.path),
        "init": arguments.strip_secrets(init),
        "features": {name: value for name, value in session.options._asdict().items() if name != "log_model"},
        "service": None if info else lifecycle.service,
        "handle": info and info._asdict(),
        "details": metadata and metadata._asdict(),
        "finished": lifecycle.is_over,
        "predates_workers": session.predates_workers,
        "buffer": redact.hide_in(vars(session.buffer)),
    }
    return restore, (stored,)


def restore(stored: dict[str, Any]) -> Session:
    if stored["version"] > VERSION:
        raise ValueError(
            f"This logger was pickled in format {stored['version']}, and this release of lightning_wandb_xla reads"
            f" up to {VERSION}. Upgrade lightning_wandb_xla."
        )
    key = stored["key"]
    with registry.lock:
        session = next((one for one in list(registry.known) if one.key == key), None)
        if session and (session.lifecycle.ends_here or stored["process"] == process.unique_name(os.getpid())):
            return session
        session = session or Session(key, stored["folder"])
        if session.lifecycle.client is None:
            _load_state(session, stored)
        # Any other logger, such as one in an old checkpoint, has no effect until it is used.
        if process.is_child() and folder.main_process_is_alive(key):
            session.place.mark_received()
            session.activate()
            stage.offer(session)
            ranks.worker_patches.apply()
    return session


def _load_state(session: Session, stored: dict[str, Any]) -> None:
    """Take what another process knew of the run."""
    info = stored["handle"] and RunInfo(**stored["handle"])
    init = arguments.with_offered_secrets(session.key, stored["init"])
    session.lifecycle.plan(init, stored["service"] or (info and info.service))
    session.lifecycle.learn(info, stored["details"] and RunMetadata(**stored["details"]))
    session.add_options(LoggerOptions(**stored["features"]))
    session.replace_buffer(CallBuffer(**stored["buffer"]))
    session.place.set_logger_id(None)
    session.place.set_writer(Writer.THIS_PROCESS)
    if stored["predates_workers"]:
        session.mark_as_predating_workers()
    if stored["finished"] or session.job.main_run.read("finished"):
        session.lifecycle.give_up()
        registry.remove(session)


copyreg.pickle(Session, _reduce)
