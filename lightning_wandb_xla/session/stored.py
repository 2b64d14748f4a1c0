"""How a session is pickled: as a call of ``restore``, with plain data.

This is a stored format, since a logger lands in checkpoints through ``save_hyperparameters``. So ``restore`` keeps its
name and its place, and reads every version up to ``VERSION``. ``format1`` converts the first.
"""

import copyreg
import os
from typing import Any

from lightning_wandb_xla.job import credentials, folder
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.run.buffer import Buffer
from lightning_wandb_xla.session import process
from lightning_wandb_xla.session.plan import Features, Plan
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.state import Event, Phase
from lightning_wandb_xla.upstream import python

VERSION = 2
#: Once the run exists, other processes get these from the shared folder.
LARGE = ("config", "notes")


def _reduce(session: Session) -> tuple[Any, ...]:
    (init, features, service), handle, state = session.plan, session.handle(wait=False), session.state
    details, is_finished = session.details(), state.is_over or state.phase is Phase.SET_ASIDE
    if handle is not None:
        init = {name: value for name, value in init.items() if name not in LARGE}
    is_shared = details is None or is_finished or session.directory.share(details)
    stored = {
        "version": VERSION,
        "key": session.key,
        "process": folder.process_name(os.getpid()),
        "folder": str(session.folder.path),
        "init": credentials.without(init),
        "features": features._asdict(),
        "service": None if handle else service,
        "handle": handle and handle._asdict(),
        "details": None if details is None or is_shared else details._asdict(),
        "finished": is_finished,
        "predates_workers": state.predates_workers,
        "buffer": session.buffer.as_data(),
    }
    return restore, (stored,)


def restore(stored: dict[str, Any]) -> Session:
    if stored["version"] > VERSION:
        raise ValueError(
            f"This logger was pickled in format {stored['version']}, and this release of lightning_wandb_xla reads"
            f" up to {VERSION}. Upgrade lightning_wandb_xla."
        )
    key, handle, details = stored["key"], stored["handle"], stored["details"]
    service = stored["service"] or (handle and handle["service"])
    plan = Plan(credentials.received(key, stored["init"]), Features(**stored["features"]), service)
    with process.lock:
        session = next((one for one in list(process.everyone) if one.key == key), None)
        if session is not None and (session.state.ends_here or stored["process"] == folder.process_name(os.getpid())):
            return session
        session = session or process.new_session(key, stored["folder"], plan)
        if session.connection is None:
            is_finished = stored["finished"] or session.folder.has("finished")
            news = [Event.OPENED_BEFORE_LAUNCH] * stored["predates_workers"] + [Event.GAVE_UP] * is_finished
            session.received(
                plan, Buffer(**stored["buffer"]), handle and Handle(**handle), details and Details(**details), *news
            )
        # Any other logger, such as one in an old checkpoint, has no effect until it is used.
        is_from_the_launcher = python.in_child() and folder.launcher_is_alive(key)
        if is_from_the_launcher and not session.state.is_over:
            process.received.add(session)
            process.update(session)
            process.offer_as_current(session)
    if is_from_the_launcher:
        process.expect_cores()
    return session


copyreg.pickle(Session, _reduce)
