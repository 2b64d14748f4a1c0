"""How a session is pickled: as a call of ``restore``, with plain data.

This is a stored format, since a logger lands in checkpoints through ``save_hyperparameters``. So ``restore`` keeps its
name and its place, and reads every version up to ``VERSION``. ``compat.format1`` converts the first.
"""

import copyreg
import os
from typing import Any

from lightning_wandb_xla.job import credentials, folder, notes
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.run.buffer import Buffer
from lightning_wandb_xla.run.plan import Options, Plan
from lightning_wandb_xla.session import current, stages, starter
from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.state import Event
from lightning_wandb_xla.upstream import python, xla

VERSION = 2
#: Once the run exists, other processes get these arguments of ``wandb.init`` from the shared folder.
LARGE_ARGUMENTS = ("config", "notes")


def large_arguments(session: Session) -> dict[str, Any]:
    """Return them as the run has them."""
    details = session._context.details()
    return {name: getattr(details, name) for name in LARGE_ARGUMENTS if details}


def _reduce(session: Session) -> tuple[Any, ...]:
    context = session._context
    (init, options, service), handle, state = context.plan, context.handle(wait=False), context.state
    details, is_finished = context.details(), state.is_closed
    if handle is not None:
        init = {name: value for name, value in init.items() if name not in LARGE_ARGUMENTS}
    is_shared = details is None or is_finished or context.directory.share(details)
    stored = {
        "version": VERSION,
        "key": context.key,
        "process": folder.process_name(os.getpid()),
        "folder": str(context.folder.path),
        "init": credentials.without(init),
        "features": {name: value for name, value in options._asdict().items() if name != "log_model"},
        "service": None if handle else service,
        "handle": handle and handle._asdict(),
        "details": None if details is None or is_shared else details._asdict(),
        "finished": is_finished,
        "predates_workers": state.predates_workers,
        "buffer": context.buffer.as_data(),
    }
    return restore, (stored,)


def restore(stored: dict[str, Any]) -> Session:
    if stored["version"] > VERSION:
        raise ValueError(
            f"This logger was pickled in format {stored['version']}, and this release of lightning_wandb_xla reads"
            f" up to {VERSION}. Upgrade lightning_wandb_xla."
        )
    key, handle = stored["key"], stored["handle"]
    service = stored["service"] or (handle and handle["service"])
    plan = Plan(credentials.received(key, stored["init"]), Options(**stored["features"]), service)
    with registry.lock:
        context = next((one for one in list(registry.known) if one.key == key), None)
        if context is not None and (context.state.ends_here or stored["process"] == folder.process_name(os.getpid())):
            return Session(context)
        context = context or starter.new_context(key, stored["folder"], plan)
        if context.connection is None:
            _take_over(context, plan, stored)
        # Any other logger, such as one in an old checkpoint, has no effect until it is used.
        is_from_the_launcher = python.in_child() and folder.launcher_is_alive(key)
        if is_from_the_launcher and not context.state.is_over:
            registry.received.add(context)
            starter.on_change(context)
            current.offer(context)
    if is_from_the_launcher:
        xla.before_core_starts(stages.start_thread)
    return Session(context)


def _take_over(context: Context, plan: Plan, stored: dict[str, Any]) -> None:
    """Take what another process knew of the run."""
    context.set_plan(plan)
    context.buffer, context.construction = Buffer(**stored["buffer"]), None
    context.directory.learn(stored["details"] and Details(**stored["details"]))
    context.apply(Event.WRITES, quietly=True)
    if stored["handle"]:
        context.apply(Event.LEARNED, quietly=True, handle=Handle(**stored["handle"]))
    if stored["predates_workers"]:
        context.apply(Event.OPENED_BEFORE_LAUNCH, quietly=True)
    if stored["finished"] or context.folder.has(notes.FINISHED):
        context.apply(Event.GAVE_UP, quietly=True)


copyreg.pickle(Session, _reduce)
