"""The sessions of this process, and what must happen to them when it forks, gets SIGTERM or exits."""

import atexit
import contextlib
import functools
import gc
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import credentials, failures, folder, signals
from lightning_wandb_xla.monitor import watchdog
from lightning_wandb_xla.ranks import binding, cores
from lightning_wandb_xla.run import ending
from lightning_wandb_xla.session import current
from lightning_wandb_xla.session.plan import Plan
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.state import Ender, Phase
from lightning_wandb_xla.upstream import patching, python, wandb_service, xla

#: How many runs stay open for a script that still holds their loggers, once later loggers have taken their place.
MOST_IDLE = 10

#: Those that are in use, and neither finished nor set aside. Oldest first.
sessions: list[Session] = []
#: Every session that something still refers to.
everyone: weakref.WeakSet[Session] = weakref.WeakSet()
#: Those that were pickled to this process by its own launcher.
received: weakref.WeakSet[Session] = weakref.WeakSet()
lock = threading.RLock()

_has_child_exit = False
_at_exit_began = False


class _Thread(threading.local):
    stages = 0

    def count(self, change: int) -> None:
        self.stages = max(0, self.stages + change)


_thread = _Thread()


def new_session(key: str, path: str, plan: Plan) -> Session:
    session = Session(key, path, plan, update)
    everyone.add(session)
    weakref.finalize(session, patching.undo, patching.Scope.LOGGER, lambda: any(everyone))
    return session


def update(session: Session) -> None:
    """Bring the process in line with this session's state."""
    with lock:
        is_active = session.state.phase not in (Phase.FINISHED, Phase.SET_ASIDE)
        if is_active and session not in sessions:
            sessions.append(session)
        elif not is_active and session in sessions:
            sessions.remove(session)
        session.watches.listen(is_active and not session.state.is_over)
        if is_active:
            credentials.offer_to_workers(session.key, session.plan.init)
            _arm()
        else:
            credentials.withdraw(session.key)
        current.update(sessions, session)
        if not sessions:
            signals.uninstall()
            patching.undo(patching.Scope.RUN)


def is_in_stage() -> bool:
    return _thread.stages > 0


def offer_as_current(session: Session) -> None:
    """A logger that is constructed or unpickled in the middle of a stage does not take the stage's place."""
    with lock:
        if not is_in_stage():
            current.choose(sessions, session, for_process=not any(one.stages for one in sessions))


@contextlib.contextmanager
def stage(its_sessions: list[Session]) -> Iterator[None]:
    """The first of them is current from now on, or else until the stage around this one goes on."""
    outer = current.of_this_thread() if is_in_stage() else None
    for session in its_sessions:
        session.count_stage(1)
        session.reopen()
    with lock:
        for session in its_sessions:
            update(session)
        if not its_sessions[0].state.is_over:
            current.choose(sessions, its_sessions[0])
    _thread.count(1)
    try:
        yield
    finally:
        _thread.count(-1)
        for session in its_sessions:
            session.count_stage(-1)
        with lock:
            if outer is not None and not outer.state.is_over:
                current.choose(sessions, outer)


def _arm() -> None:
    """Make sure that we hear of this process's end, and before wandb does, which may just have started its service."""
    global _has_child_exit
    if not _at_exit_began:
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)
    if python.in_child() and not python.importing_main_again() and not _has_child_exit:
        _has_child_exit = True
        python.at_child_exit(_at_exit)
    if not cores.is_helper_process():
        deadline.reserve(len(sessions) + 5)  # one to finish each run, and the most that one of them needs besides
        signals.install(lambda: sessions, _flush_on_sigterm, _finish_on_sigterm, _at_exit)


def set_aside_idle(keep: list[Session]) -> None:
    """A later logger is taking over. End the runs that the script has let go of, and the oldest if there are many."""
    idle = [one for one in list(sessions) if one.is_used and not one.stages and one not in keep]
    idle = [
        one for one in idle if one.state.ender is not Ender.USER and not (one.callers.joined and cores.thread_core())
    ]
    if any(one.loggers for one in idle):
        gc.collect()  # a logger is usually in a cycle with its Trainer
    kept = [one for one in reversed(idle) if one.loggers or current.is_another_threads(one)][:MOST_IDLE]
    for session in (one for one in idle if one not in kept):
        if session.state.ends_here and session.connection is not None:
            session.leave(None)
            session.end(None, for_now=True)
        elif not session.loggers and session.callers.construction is not None:
            session.finish()


def monitor(session: Session) -> None:
    """Follow the calling core for ``stall_timeout`` and ``health``, until it leaves or trains with another logger."""
    for other in list(sessions):
        if other is not session and not other.stages and other.parts.monitor.follows_this_thread():
            other.parts.monitor.stop()
    features, core = session.plan.features, session.core() or cores.ALONE
    if features.monitors and not session.state.is_over and session.folder.exists():
        if features.stall_timeout is not None:
            watchdog.prepare(session.folder, features.stall_timeout, core.host, session.key, session.plan.init)
        session.parts.monitor.start(core, features.stall_timeout is not None, features.health)


# PJRT threads


def expect_cores() -> None:
    """In a worker that has received a logger: have each PJRT thread join before the user's function runs."""
    xla.before_core_starts(_start_core)


def _start_core() -> None:
    for session in list(sessions):
        if session in received:
            binding.bind()
            session.writer(create=False)
            monitor(session)


def _leave(error: BaseException | None) -> None:
    core = cores.thread_core()
    joined = [session for session in list(sessions) if core and core.ordinal in session.callers.joined]
    if core and joined and error and failures.is_failure(error):
        failures.announce(core.ordinal, error)
    for session in joined:
        with session.once.trying("compute the last rows"):
            session.leave(error)


# The end of the process


def _after_fork() -> None:
    global lock, _has_child_exit, _at_exit_began
    lock, _has_child_exit, _at_exit_began = threading.RLock(), False, False
    _thread.count(-_thread.stages)
    received.clear()
    if everyone:
        cores.forked()
    for session in list(everyone):
        session.forked()
    if sessions:
        sessions[:] = [session for session in sessions if not session.state.is_over]
        wandb_service.disarm_after_fork()


def _flush_on_sigterm() -> None:
    for session in list(sessions):
        # Workers only flush: launchers also send them SIGTERM when a sibling has failed.
        if session.state.ends_here and not failures.any_raised(session.folder) and session.open_if_created():
            session.parts.call("mark the run as preempted", _mark_as_preempted)
        session.parts.flush()


def _mark_as_preempted(run: Any) -> None:
    """An agent sends SIGTERM to stop a trial early, and W&B would queue a preempted one again."""
    if not run.sweep_id:
        run.mark_preempting()


def _finish_on_sigterm() -> None:
    # All at the same time, so that one deadline covers them.
    code, ends = 128 + signal.SIGTERM, [one.end for one in list(sessions) if one.state.ends_here]
    tasks = [deadline.start(functools.partial(end, code, signals.FINISH_DEADLINE)) for end in ends]
    for session in [one for one in list(sessions) if not one.state.ends_here]:
        session.parts.report_losses(is_last=True)
    for task in tasks:
        deadline.wait(task, 2 * signals.FINISH_DEADLINE)
    _clean_up()


def _at_exit() -> None:
    global _at_exit_began
    _at_exit_began = True
    is_interactive = hasattr(sys, "ps1")  # it keeps `last_value` from any earlier mistake
    error = sys.exc_info()[1] or (None if is_interactive else getattr(sys, "last_value", None))
    script_code = (0 if is_interactive else wandb_service.script_exit_code()) or int(failures.is_failure(error))
    latest = current.latest()
    with signals.protected():
        for session in list(sessions):
            # The script's failure is that of the run that it was working on, and not of the folds before it.
            is_latest = session is latest or latest is None or not session.is_used
            with session.once.trying("compute the last rows"):
                session.leave(error if session is latest else None)
            session.callers.close()
            if session.state.ender is Ender.THIS_PROCESS:
                session.end(session.postponed_exit_code or (is_latest and script_code) or None)
            else:
                session.parts.report_losses(is_last=True)
        _clean_up()


def _clean_up() -> None:
    ending.drop_abandoned()
    folder.remove_all()


cores.on_leave.append(_leave)
os.register_at_fork(after_in_child=_after_fork)
