"""Follows the process group's beginning, where a rank waits for the others before it is a core, and its end."""

import os
import sys
import threading
from typing import Any

from lightning_wandb_xla.job import failures, outcome, signals
from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.upstream import patches, python, torch

STOPPED = "it got SIGTERM before all ranks had connected. Another has probably died in its set-up: see their output."
#: An event for each call of ``init_process_group`` that has not returned.
_waiting: set[threading.Event] = set()


def install() -> None:
    patches.CONNECTING.wrap(_init_process_group)
    patches.DISCONNECTING.wrap(_destroy_process_group)


def is_setting_up(context: Context) -> bool:
    """Whether the ranks have yet to meet, so that one of them could die without a word to the others."""
    is_restart = torch.restart_count() != "0" and _number({}, "world_size") > 1
    return bool(_waiting) or (is_restart and context.core() is None and not failures.running(context.folder))


def _init_process_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    rank, world = (_number(kwargs, name) for name in ("rank", "world_size"))
    if (context := registry.current()) is None or world <= 1:
        return original(*args, **kwargs)
    _waiting.add(connected := threading.Event())
    try:
        if not kwargs.keys() & {"store", "init_method"} and len(args) < 2:
            context.features.each(lambda feature: feature.on_connecting(rank, world, connected))
        with signals.heard_in_native_code():
            return original(*args, **kwargs)
    finally:
        _waiting.discard(connected)
        connected.set()


def _destroy_process_group(original: Any, group: Any = None) -> Any:
    if group is None:
        for context in list(registry.active):
            with context.once.trying("leave the process group's store"):
                _before_disconnecting(context)
    return original(group)


def _before_disconnecting(context: Context) -> None:
    """A ``finally`` block or Lightning's exit handler comes before we would hear of the script's error."""
    core, uncaught = context.core(), python.uncaught_error()
    error = uncaught or sys.exc_info()[1]
    has_failed = failures.is_failure(error) and context is registry.latest()
    if core is not None and error is not None and has_failed:
        cause = failures.cause_of(core.ordinal, error)
        if uncaught or cause.kind == outcome.ERROR:
            context.ledger.tell(core, cause if uncaught else cause._replace(kind=outcome.UNWINDING))
    if has_failed or (core is not None and core.ordinal == 0):
        context.ledger.poll(core)
    context.features.each(lambda feature: feature.on_disconnecting())
    context.ledger.wait()


def _number(arguments: dict[str, Any], name: str) -> int:
    """Return the argument, or else the variable that torch takes in its place."""
    given = str(arguments.get(name, -1))
    text = given if given.isdecimal() else os.environ.get(name.upper(), "")
    return int(text) if text.isdecimal() else 0
