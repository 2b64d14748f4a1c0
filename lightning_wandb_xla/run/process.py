"""The sessions of this process, and what must happen to them when it forks, gets SIGTERM or exits.

It also decides what ``wandb.run``, ``wandb.log`` and the other globals mean to each thread. A run that the user started
and that no logger has adopted is left exactly as wandb has it.
"""

import atexit
import functools
import os
import signal
import sys
import threading
from typing import TYPE_CHECKING, Any

from lightning_wandb_xla.notices import warn
from lightning_wandb_xla.ranks import binding, cores
from lightning_wandb_xla.run import ending, failures, signals
from lightning_wandb_xla.run.board import Board
from lightning_wandb_xla.upstream import background, python, xla
from lightning_wandb_xla.upstream import wandb as upstream

if TYPE_CHECKING:
    from lightning_wandb_xla.run.session import Session

#: Unfinished sessions, oldest first.
sessions: list["Session"] = []
#: The one that wandb's globals stand for, and that gets the console.
current: "Session | None" = None
#: Boards to remove at exit. A rank that runs the script again may look for one long after its run has ended.
boards: list[Board] = []
lock = threading.RLock()

_exit_armed = False


@functools.cache
def _install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    upstream.route_globals(_route)
    upstream.around("init", _init)
    upstream.around("teardown", _teardown)
    cores.on_leave.append(_leave)


def add(session: "Session") -> None:
    with lock:
        _install()
        if session not in sessions:
            sessions.append(session)
    arm()


def remove(session: "Session") -> None:
    with lock:
        if session in sessions:
            sessions.remove(session)
        if current is session:
            make_current(None)
        if not sessions:
            signals.uninstall()


def make_current(session: "Session | None") -> None:
    global current
    with lock:
        current = session
        for other in sorted(sessions, key=lambda other: other is session):
            other.capture_console(other is session)


def arm() -> None:
    """Make sure that we hear of this process's end. Call it again once wandb has started its service."""
    global _exit_armed
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)  # last in, so it runs before wandb's
    if python.in_child() and not python.importing_main_again() and not _exit_armed:
        _exit_armed = True
        python.at_child_exit(_at_exit)
    if not cores.is_helper_process():
        background.reserve(len(sessions) + 1)  # one to finish each run, and one to close their files
        signals.install(_flush_on_sigterm, _finish_on_sigterm)


def expect_cores() -> None:
    """In a worker that has received a logger: have each PJRT thread join before the user's function runs."""
    xla.before_core_starts(_start_core)


def _start_core() -> None:
    for session in list(sessions):
        if session.arrived:
            binding.bind()
            session.writer(create=False)


def _leave(error: BaseException | None) -> None:
    core = cores.thread_core()
    joined = [session for session in list(sessions) if core and core.ordinal in session.joined]
    if core and joined and error and failures.is_failure(error):
        failures.announce(core.ordinal, error)
    for session in joined:
        session.leave(error)


def _route(name: str, own: Any) -> Any:
    session, theirs = current, upstream.global_run()
    if session is None or (theirs is not None and not any(other.holds(theirs) for other in list(sessions))):
        return own
    is_core = session.core() is not None
    # Reading a global must not make a forked child attach, or a launcher create.
    link = session.writer(create=is_core and name != "run") if is_core or session.owned or session.link else None
    run = None if link is None or link.dead else link.run
    return run if name == "run" else getattr(run or session.stand_in, name)


def _init(original: Any, *args: Any, **kwargs: Any) -> Any:
    ours = [session for session in list(sessions) if session.link and not session.adopted]
    run = original(*args, **kwargs)
    cure = "Call wandb.init() before the logger is constructed, or pass eager=False to the logger."
    if (args or kwargs) and any(session.holds(run) for session in ours):
        warn(f"wandb.init() returned the run that the logger had already created, and ignored its arguments. {cure}")
    elif any(session.finished for session in ours):
        warn(f"wandb.init() finished the run that the logger had created, so the logger now records nothing. {cure}")
    return run


def _teardown(original: Any, exit_code: int | None = None) -> None:
    for session in list(sessions):
        if session.link:
            session.finish(exit_code)
    ending.drop_abandoned()
    original(exit_code)


def _after_fork() -> None:
    global lock, _exit_armed
    lock, _exit_armed = threading.RLock(), False
    ending.abandoned.clear()
    boards.clear()
    signals.uninstall()
    if sessions:
        upstream.disarm_after_fork()
    for session in sessions:
        session.forked()


def _flush_on_sigterm() -> None:
    for session in list(sessions):
        # Workers only flush: launchers also send them SIGTERM when a sibling has failed.
        preempted = session.owned and not session.board.read_all("failure-")
        if preempted and (link := session.open_if_created()) and link.live:
            link.run.mark_preempting()
        session.flush()


def _finish_on_sigterm() -> None:
    code, limit = 128 + signal.SIGTERM, signals.FINISH_DEADLINE
    # All at the same time, so that one deadline covers them.
    threads = [threading.Thread(target=one.end, args=(code, limit), daemon=True) for one in sessions if one.owned]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    _clean_up()


def _at_exit() -> None:
    # An interactive interpreter keeps `last_value` from any earlier mistake.
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    exit_code = getattr(upstream.exit_hooks(), "exit_code", 0) if not hasattr(sys, "ps1") else 0
    for session in list(sessions):
        session.leave(error if session is current else None)
        if session.owned and not session.adopted:
            session.end(session.exit_code or exit_code or int(failures.is_failure(error)) or None)
    _clean_up()


def _clean_up() -> None:
    ending.drop_abandoned()
    while boards:
        boards.pop().destroy()
