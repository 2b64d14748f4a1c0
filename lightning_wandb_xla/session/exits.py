"""What happens to this process's runs when it exits, gets SIGTERM or forks, and when a PJRT thread ends."""

import atexit
import functools
import os
import sys
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import failures, folder, outcome, signals
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.run import ending
from lightning_wandb_xla.session import closer, connecting, current, opener
from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.state import Ender, Event
from lightning_wandb_xla.upstream import patches, python, wandb_service

#: The most threads that ending a run needs, beside the one that finishes it.
_HELPER_THREADS = 5
_armed: dict[str, object] = {}


def arm() -> None:
    """Make sure that we hear of this process's end, and before wandb does, which may just have started its service."""
    if _armed.get("atexit", ()) != (service := wandb_service.address()):
        _armed["atexit"] = service
        atexit.unregister(_at_exit_unless_wandb_follows)
        atexit.register(_at_exit_unless_wandb_follows)
    patches.SERVICE_EXIT.wrap(_before_wandbs_exit)
    if python.in_child() and not python.importing_main_again() and "child" not in _armed:
        _armed["child"] = True
        python.at_child_exit(_at_exit)
    if python.in_child() or os.environ.get("WORLD_SIZE", "1") != "1":
        connecting.install()
    if not cores.is_helper_process():
        deadline.reserve(sum(context.state.ends_here for context in registry.active) + _HELPER_THREADS)
        signals.install(lambda: registry.active, _flush_on_sigterm, _finish_on_sigterm, _at_exit)


def _at_exit_unless_wandb_follows() -> None:
    """End the runs, unless wandb's own exit handler will. The script's handlers can log until then."""
    if not registry.active or not wandb_service.is_ours():
        _at_exit()


def _before_wandbs_exit(original: Any, service: Any, *args: Any, **kwargs: Any) -> Any:
    if service is wandb_service.connection():  # wandb.teardown() has let go of it by now
        _at_exit()
        if service is not wandb_service.connection():  # it was stuck, and we have ended it
            return None
    return original(service, *args, **kwargs)


def _at_exit() -> None:
    error = sys.exc_info()[1] or python.uncaught_error()
    given_code = 0 if python.is_interactive() else wandb_service.script_exit_code()
    script_code = given_code or int(failures.is_failure(error))
    latest = registry.latest()
    with signals.protected():
        for context in list(registry.active):
            with context.once.trying("compute the last rows"):
                closer.on_core_exit(context, error if context is latest else None)
            # A thread that outlived its core may have joined again in that core's name.
            context.apply(Event.EXIT_BEGAN, quietly=True)
            context.depart(*context.joined)
            exit_code = context.state.postponed_exit_code
            # The script's failure is that of the run that it was working on, and not of the folds before it.
            is_other_fold = latest is not None and context is not latest and context.state.is_used
            if script_code and not exit_code and not is_other_fold and not context.state.is_superseded:
                exit_code = script_code
            if context.state.ender is Ender.THIS_PROCESS:
                closer.finish_run(context, exit_code)
            else:
                context.channel.report_losses(is_last=True)
            context.ledger.close()
        _clean_up(script_code)


def _clean_up(exit_code: int, limit: float | None = None) -> None:
    ending.drop_abandoned(exit_code, limit)
    folder.remove_all()


def note_sigterm() -> None:
    """Note that this process has got SIGTERM or SLURM's notice, from within a signal handler."""
    # A process that the script has forked inherits that handler, and has joined nothing.
    signals.within_deadline(lambda: _note_sigterm([context for context in list(registry.active) if context.joined]))


def _note_sigterm(contexts: list[Context]) -> None:
    for context in contexts:
        core = context.core()
        if connecting.is_setting_up(context):
            cause = Cause(outcome.ERROR, f"{failures.name_of(core and core.ordinal)}: {connecting.STOPPED}")
        else:
            cause = Cause(outcome.SIGTERM if context.state.ends_here else outcome.WORKER_SIGTERM)
        if not context.state.is_superseded:
            context.ledger.tell(core, Cause(outcome.SIGTERM))  # one host may be preempted alone
            failures.post_sigterm(context.folder, cause)


def _flush_on_sigterm() -> None:
    _note_sigterm(list(registry.active))
    for context in list(registry.active):
        if context.state.ends_here and opener.open_if_created(context):
            context.features.each(lambda feature: feature.on_sigterm())
        context.channel.flush()


def _finish_on_sigterm() -> None:
    """End all runs at the same time, so that one deadline covers them."""
    code, tasks = signals.TERMINATED, []
    for context in list(registry.active):
        if context.state.ends_here:
            finish = functools.partial(closer.finish_run, context, None if context.state.is_superseded else code)
            tasks.append(deadline.start(functools.partial(finish, signals.FINISH_DEADLINE)))
        else:
            context.channel.report_losses(is_last=True)
    for task in tasks:
        deadline.wait(task, 2 * signals.FINISH_DEADLINE)
    _clean_up(code, limit=1)


def _on_thread_exit(error: BaseException | None) -> None:
    core = cores.thread_core()
    joined = [context for context in list(registry.active) if core and core.ordinal in context.joined]
    if core and joined and error and failures.is_failure(error):
        failures.announce(core.ordinal, error)
    for context in joined:
        with context.once.trying("compute the last rows"):
            closer.on_core_exit(context, error)


def _after_fork() -> None:
    _armed.clear()
    registry.reset_after_fork()
    if registry.known:
        cores.forked()
    for context in list(registry.known):
        context.after_fork()
    if registry.active:
        registry.active[:] = [context for context in registry.active if not context.state.is_over]
        wandb_service.disarm_after_fork()
        current.set_globals()


cores.on_thread_exit.append(_on_thread_exit)
os.register_at_fork(after_in_child=_after_fork)
