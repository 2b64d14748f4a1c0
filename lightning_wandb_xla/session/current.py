"""Which session ``wandb.run``, ``wandb.log`` and the other globals stand for, and which gets the console.

It is the one that the calling thread last constructed or began a stage with, so that trials on threads each have their
own. A run that the user started and that no logger has adopted is left exactly as wandb has it.

The caller holds the process's lock.
"""

import functools
import inspect
import threading
import weakref
from typing import Any

from lightning_wandb_xla.notices import warn
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.run import ending, options
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.state import Ender, Phase
from lightning_wandb_xla.upstream import patches, python, wandb_globals, wandb_service

#: What each thread has chosen. None once that has finished.
_choices: weakref.WeakKeyDictionary[threading.Thread, Session | None] = weakref.WeakKeyDictionary()
#: The last choice of any thread, and that thread.
_latest: tuple[Session, threading.Thread] | None = None


def latest() -> Session | None:
    return _latest and _latest[0]


def of_this_thread() -> Session | None:
    """A thread whose own run has ended does not get that of another thread, while that is alive to use it."""
    thread, last = threading.current_thread(), _latest
    if (mine := _choices.get(thread)) is not None:
        return mine
    return None if last is None or (thread in _choices and last[1].is_alive()) else last[0]


def is_another_threads(session: Session) -> bool:
    """If so, that thread can still write to it through ``wandb.log``."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    return any(_choices.get(thread) is session for thread in others)


def choose(sessions: list[Session], session: Session, for_process: bool = True) -> None:
    global _latest
    _choices[threading.current_thread()] = session
    if for_process:
        _latest = session, threading.current_thread()
    update(sessions, session)


def update(sessions: list[Session], changed: Session) -> None:
    global _latest
    if changed.state.phase is Phase.FINISHED:
        _latest = None if latest() is changed else _latest
        _choices.update({thread: None for thread, session in list(_choices.items()) if session is changed})
    wanted = _is_first_core if python.in_child() else None
    for session in sorted(sessions, key=lambda session: session is latest()):
        if (connection := session.connection) is not None:
            connection.capture_console(session is latest(), wanted)
    _route(sessions)


def _route(sessions: list[Session]) -> None:
    theirs = wandb_globals.own_run()
    if sessions and (theirs is None or any(session.holds(theirs) for session in sessions)):
        wandb_globals.take(_answer)
    else:
        wandb_globals.give_back()
    if sessions:
        wandb_globals.on_reset(functools.partial(_route, sessions))
        patches.INIT.wrap(functools.partial(_init, sessions))
        patches.TEARDOWN.wrap(functools.partial(_teardown, sessions))


def _is_first_core() -> bool:
    core = cores.thread_core()
    return core is None or core.ordinal == 0


def _answer(name: str, own: Any) -> Any:
    session = of_this_thread()
    if session is None or wandb_globals.is_opening():
        return own
    is_core = session.core() is not None
    # Reading a global must not make a forked child attach, or a launcher create.
    may_open = (is_core or session.state.ends_here or session.connection) and session.state.phase is not Phase.SET_ASIDE
    run = session.run(create=is_core and name != "run") if may_open else None
    return run if name == "run" else getattr(run or session.stand_in, name)


def _init(sessions: list[Session], original: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock logger would adopt a run that the script starts before the logger is used. Ours becomes that run."""
    if wandb_globals.is_opening():
        return original(*args, **kwargs)
    given = {
        name: value for name, value in zip(options.known_names(), args, strict=False) if value is not None
    } | kwargs
    session = of_this_thread()
    is_another = "create_new" in (
        given.get("reinit"),
        options.setting(given, "reinit"),
        wandb_service.settings().reinit,
    )
    is_ours = session is not None and session.state.ender is not Ender.USER and session.connection is not None
    if session is not None and is_ours and not is_another and not session.is_used and (run := session.run()):
        inspect.signature(original).bind(*args, **kwargs)
        session.change(options.checked(given), "wandb.init()")
        return session.experiment() and run
    ours = [one for one in list(sessions) if one.connection and one.state.ender is not Ender.USER]
    if (
        not is_another and not is_ours
    ):  # wandb would hand out an earlier logger's run, which was left open for later rows
        for idle in (one for one in ours if one.is_used and one.state.ends_here and one is not latest()):
            idle.end(None, for_now=True)
    run = original(*args, **kwargs)
    cure = "Call wandb.init() before the logger is first used."
    if given and any(one.holds(run) for one in ours):
        warn(f"wandb.init() returned the run that the logger had already created, and ignored its arguments. {cure}")
    elif session in ours and session is not None and session.state.is_over:
        warn(f"wandb.init() finished the run that the logger had created, so the logger now records nothing. {cure}")
    return run


def _teardown(sessions: list[Session], original: Any, exit_code: int | None = None) -> None:
    for session in list(sessions):
        if session.connection:
            session.finish(exit_code)
    ending.drop_abandoned()
    original(exit_code)
