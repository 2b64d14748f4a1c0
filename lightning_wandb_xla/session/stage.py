"""What happens to the runs as a stage (``fit``, ``test``, a Fabric launch) passes, and which of them is current."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lightning_wandb_xla.client import opening, service
from lightning_wandb_xla.rank import may_have_peers, thread_rank
from lightning_wandb_xla.session import current, exits, failures, shutdown
from lightning_wandb_xla.session.lifecycle import Owner
from lightning_wandb_xla.session.plugins import Workers
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.role import Writer
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.stand_in import CallBuffer
from lightning_wandb_xla.util import process

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

#: Beyond this many earlier runs, those whose logger is gone are finished. Each costs a thread and file descriptors.
MOST_IDLE = 10


class _ThisThread(threading.local):
    is_in_stage = False
    #: The Trainer, with our logger, whose stage this rank is running.
    trainer: Any = None


this_thread = _ThisThread()


def choose(session: Session, for_process: bool = True) -> None:
    with registry.lock:
        if session.is_active:
            registry.choose(session, for_process)
            current.follow()


def offer(session: Session) -> None:
    """Make a logger current that has been constructed or unpickled, unless that is in the middle of a stage."""
    if not this_thread.is_in_stage:
        choose(session, for_process=not any(other.stages for other in registry.active))


def supersede_others(kept: list[Session]) -> None:
    """Note that these take over from the idle sessions, and finish the oldest of those whose loggers are gone."""

    def is_idle(session: Session) -> bool:
        has_sibling = bool(session.place.running) and thread_rank() is not None
        return session not in kept and not session.stages and not has_sibling

    idle = list(filter(is_idle, registry.active))
    for session in idle:
        session.mark_superseded(session.is_used and session.lifecycle.owner is Owner.THIS_PROCESS)
    oldest = idle[: max(0, len(idle) - MOST_IDLE)]
    if not all(session.is_logger_gone for session in oldest):
        gc.collect()  # a Trainer that the script has dropped holds its logger in a cycle
    for session in oldest:
        if session.is_logger_gone and not registry.is_chosen(session):
            session.finish()


@contextlib.contextmanager
def _in_stage(sessions: list[Session]) -> Iterator[None]:
    """Make the first of them current from now on, or else until the stage around this one goes on."""
    token, was_in_stage = object(), this_thread.is_in_stage
    outer = registry.current() if was_in_stage else None
    try:
        this_thread.is_in_stage = True
        for session in sessions:
            session.stages.add(token)
            session.mark_superseded(False)
            session.activate()
        choose(sessions[0])
        yield
    finally:
        this_thread.is_in_stage = was_in_stage
        for session in sessions:
            session.stages.discard(token)
            session.mark_used()
        if outer is not None:
            choose(outer)


@contextlib.contextmanager
def launch(sessions: list[Session], workers: Workers | None, trains: bool) -> Iterator[None]:
    """Wrap a stage in the process that starts it. Without ``workers``, that process is itself a rank."""
    error = None
    with _in_stage(sessions), contextlib.ExitStack() as stack:
        if trains:
            supersede_others(sessions)
        for session in sessions:
            if session.is_active:
                _begin(session, workers, stack)
        if workers is Workers.XLA:
            stack.enter_context(shutdown.interrupt_stops_workers())
        try:
            yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            for session in sessions:
                if session.is_active:
                    with session.warnings.warn_on_error("record how the stage ended"):
                        _end(session, workers, error)


def _begin(session: Session, workers: Workers | None, stack: contextlib.ExitStack) -> None:
    if workers:
        service.require_names("workers")
        stack.enter_context(exits.worker_patches.applied())
        session.place.set_strategy_rank(None)  # an earlier stage ran in this process
        session.activate(has_other_processes=True)
    if session.lifecycle.ends_here:
        session.job.clear_causes()
        service.forget_exit_code()  # Lightning calls sys.exit(1) on Ctrl-C, and the script has caught that
        session.show_failures(is_settled=False)
    session.plugins.start_launch(workers, stack)
    if session.lifecycle.client:
        session.flush()
        session.publish()
    elif workers and session.info is None:
        run = opening.users_run(session.init)
        if run:
            session.open(adopt=run)
        else:
            session.prepare_for_worker()


def _end(session: Session, workers: Workers | None, error: BaseException | None) -> None:
    if workers:
        session.add_error(None, error)
        session.open_if_created()
        if session.lifecycle.client is None and may_have_peers():
            session.place.set_writer(Writer.OTHER_PROCESS)
            session.replace_buffer(CallBuffer())
    elif error is not None and not session.place.running and not session.job.outcome().has_ended_early:
        session.leave(error)  # it has failed before it became a rank
    if session.host_client:  # no other rank may attach
        session.show_failures(is_settled=True)


@contextlib.contextmanager
def as_rank(sessions: list[Session], trainer: "Trainer | None") -> Iterator[None]:
    """Wrap one rank's part of a stage. It calls ``join`` once it knows which rank it is."""
    error, outer, this_thread.trainer = None, this_thread.trainer, trainer
    with _in_stage(sessions):
        try:
            yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            this_thread.trainer = outer
            if thread_rank() is None:  # a PJRT thread leaves later, after its launcher's last sync
                if process.is_child() and not sessions[0].is_only_rank():
                    failures.announce(sessions[0].rank(), error)
                for session in sessions:
                    if session.is_active:
                        session.leave(error)
