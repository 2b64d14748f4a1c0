"""Makes ``wandb.run``, ``wandb.log``, ``wandb.init`` and the console follow the current logger.

A run that the script started, and that no logger has adopted, is left exactly as wandb has it.
"""

import inspect
from typing import Any

from lightning_wandb_xla.notices import warn
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.run import ending, options
from lightning_wandb_xla.session import closer, opener, writer
from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.role import Role
from lightning_wandb_xla.session.state import Ender, Phase
from lightning_wandb_xla.upstream import patches, python, wandb_globals, wandb_service


def choose(context: Context, for_process: bool = True) -> None:
    """Make it the calling thread's current logger, and with ``for_process``, that of threads which have none."""
    with registry.lock:
        registry.choose(context, for_process)
        follow()


def offer(context: Context) -> None:
    """Choose a logger that is constructed or unpickled, unless that happens in the middle of a stage."""
    with registry.lock:
        if not registry.is_in_stage():
            choose(context, for_process=not registry.stage_depths)


def follow() -> None:
    """Bring the console and wandb's globals in line with the registry, whose lock the caller holds."""
    latest, wanted = registry.latest(), _is_first_core if python.in_child() else None
    for context in sorted(registry.active, key=lambda context: context is latest):
        if (connection := context.connection) is not None:
            connection.capture_console(context is latest, wanted)
    set_globals()


def set_globals() -> None:
    theirs = wandb_globals.own_run()
    if not registry.active:
        return wandb_globals.give_back()
    patches.INIT.wrap(_init)
    patches.TEARDOWN.wrap(_teardown)
    if theirs is None and (run := _run_for_all_callers()) is not None:
        return wandb_globals.point_at(run)
    if theirs is None and registry.latest() is None and registry.is_same_for_all_threads():
        return wandb_globals.give_back()  # no logger is current, as while the first one's constructor runs
    if theirs is None or any(_holds(context, theirs) for context in registry.active):
        wandb_globals.answer_with(_answer)
    else:
        wandb_globals.give_back()
    wandb_globals.on_reset(set_globals)


def _run_for_all_callers() -> Any:
    """Return the run if every caller in this process is to get the same one. Plain globals will do then."""
    context = registry.latest()
    if context is None or python.in_child() or not registry.is_same_for_all_threads():
        return None
    connection = context.channel.connection
    if connection is None or context.channel.is_companion:
        return None
    return connection.run if context.role() in (Role.WRITER, Role.TOO_LATE) else None


def _holds(context: Context, run: Any) -> bool:
    return context.channel.connection is not None and context.channel.connection.run is run


def _is_first_core() -> bool:
    return cores.thread_ordinal() == 0


def _answer(name: str, wandbs_own: Any) -> Any:
    """Return what ``wandb.<name>`` is for the calling thread."""
    context = registry.current()
    if context is None or wandb_globals.is_opening():
        return wandbs_own
    is_core = context.core() is not None
    # Reading a global must not make a forked child attach, or a launcher create.
    may_attach = is_core or context.state.ends_here or context.connection is not None
    run = None
    if may_attach and context.state.phase is not Phase.SET_ASIDE:
        run = opener.live_run(context, create=is_core and name != "run")
    return run if name == "run" else getattr(run or context.stand_in, name)


def _init(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Let ``wandb.init`` take over a logger's unused run, since the stock logger would adopt the script's."""
    if wandb_globals.is_opening():
        return original(*args, **kwargs)
    positional = {name: value for name, value in zip(options.known_names(), args, strict=False) if value is not None}
    given, context = positional | kwargs, registry.current()
    reinit = (given.get("reinit"), options.setting(given, "reinit"), wandb_service.settings().reinit)
    ours = [one for one in list(registry.active) if one.connection and one.state.ender is not Ender.USER]
    if "create_new" in reinit:
        pass
    elif context is None or context not in ours:
        # wandb would hand out an earlier logger's run, which was left open for later rows.
        for idle in (one for one in ours if one.state.is_used and one.state.ends_here and one is not registry.latest()):
            closer.set_aside(idle)
    elif not context.state.is_used and (run := opener.live_run(context)):
        inspect.signature(original).bind(*args, **kwargs)
        writer.update_arguments(context, options.checked(given), "wandb.init()")
        context.mark_used()
        return run
    run = original(*args, **kwargs)
    cure = "Call wandb.init() before the logger is first used."
    if given and any(_holds(one, run) for one in ours):
        warn(f"wandb.init() returned the run that the logger had already created, and ignored its arguments. {cure}")
    elif context is not None and context in ours and context.state.is_over:
        warn(f"wandb.init() finished the run that the logger had created, so the logger now records nothing. {cure}")
    with registry.lock:
        set_globals()
    return run


def _teardown(original: Any, exit_code: int | None = None) -> None:
    for context in list(registry.active):
        if context.connection:
            closer.finish(context, exit_code)
    ending.drop_abandoned(exit_code)
    original(exit_code)
