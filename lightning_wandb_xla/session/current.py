"""Makes ``wandb.run``, ``wandb.log``, ``wandb.init`` and the console follow the current logger.

A run that the script has started, and that no logger has adopted, is left exactly as wandb has it.
"""

import inspect
from collections.abc import Callable

from lightning_wandb_xla.client import arguments, finish, service
from lightning_wandb_xla.client import globals as wandb_globals
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.rank import thread_key
from lightning_wandb_xla.session.lifecycle import Owner
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.role import Role
from lightning_wandb_xla.util import process
from lightning_wandb_xla.util.log import warn
from lightning_wandb_xla.util.patch import Patches

patches = Patches()


def follow() -> None:
    """Bring the console and wandb's globals in line with the registry."""
    is_wanted = (lambda: thread_key() == 0) if process.is_child() else None
    with registry.lock:
        for session in sorted(registry.active, key=lambda session: session is registry.latest):
            client = session.lifecycle.client
            # wandb has set that up for the script's own run.
            if client and session.lifecycle.owner is not Owner.USER:
                client.capture_console(session is registry.latest and session.is_active, is_wanted)
        _set_globals()
        if finish.abandoned:  # wandb.teardown() has to drop them, even once the last logger has ended
            patches.apply("abandoned runs")


def _open_runs() -> list[Run]:
    return [client.run for client in (session.host_client for session in registry.active) if client]


def _set_globals() -> None:
    theirs, latest = wandb_globals.own_run(), registry.latest
    client = latest and latest.lifecycle.client
    is_plain = theirs is None and registry.is_same_for_all_threads()
    is_written_here = latest and client and not process.is_child() and latest.role() in (Role.WRITER, Role.TOO_LATE)
    if not registry.active:
        wandb_globals.stop_answering()
    elif is_plain and is_written_here and client and client.run is not None:
        wandb_globals.point_at(client.run)
    elif is_plain and latest is None:  # no logger is current, as while the first one's constructor runs
        wandb_globals.restore_globals()
    elif theirs is None or theirs in _open_runs():
        wandb_globals.answer_with(_answer)
    else:
        wandb_globals.restore_globals()


def _answer(name: str, wandbs_own: object) -> object:
    """Return what ``wandb.<name>`` is for the calling thread."""
    session = registry.current()
    if session is None or wandb_globals.is_opening():
        return wandbs_own
    # To read a global must not make a forked child attach, or a main process create the run.
    run = None
    if not session.is_plain_child():
        run = session.live_run(create=session.rank() is not None and name != "run")
    if name == "run":
        return run
    return getattr(run or session.stand_in, name)


@patches.wrap("wandb", "sdk.lib.module:unset_globals", why="The end of another run would hide the logger's.")
def _unset_globals(original: Callable[[], None]) -> None:
    wandb_globals.restore_globals()
    if wandb_globals.own_run() is not None:  # else it is ending one of ours, and its placeholders are back
        original()
    _set_globals()


@patches.wrap("wandb", ":init", why="A later wandb.init() would ignore its arguments, or end a logger's run.")
def _init(original: Callable[..., Run], *args: object, **kwargs: object) -> Run:
    """Let ``wandb.init`` take over a logger's unused run, since the stock logger would adopt the script's."""
    if wandb_globals.is_opening():
        return original(*args, **kwargs)
    positional = {name: value for name, value in zip(arguments.known_names(), args, strict=False) if value is not None}
    given, session = positional | kwargs, registry.current()
    is_new = "create_new" in (
        given.get("reinit"),
        arguments.given_settings(given).get("reinit"),
        service.settings().reinit,
    )
    ours = {
        one: one.host_client.run for one in registry.active if one.host_client and one.lifecycle.owner is not Owner.USER
    }
    current = session and ours.pop(session, None)
    if session and current and not is_new and not session.is_used and session.live_run():
        inspect.signature(original).bind(*args, **kwargs)
        session.update_init(arguments.validate(given), "wandb.init()")
        session.mark_used()
        return current
    with service.hiding(list(ours.values())):  # earlier loggers' runs, which stay open for later rows
        run = original(*args, **kwargs)
    cure = "Call wandb.init() before the logger is first used."
    if given and run is current:
        warn(f"wandb.init() returned the run that the logger had already created, and ignored its arguments. {cure}")
    elif session and current and not session.is_active:
        warn(f"wandb.init() finished the run that the logger had created, so the logger now records nothing. {cure}")
    follow()
    return run


@patches.wrap("wandb", ":teardown", why="It would end the service while rows are on their way.")
def _teardown(original: Callable[[int | None], None], exit_code: int | None = None) -> None:
    for session in registry.active:
        if session.lifecycle.client:
            session.finish(exit_code)
    finish.drop_abandoned(exit_code)
    patches.release("abandoned runs")
    original(exit_code)
