"""Follows ``torch.distributed.init_process_group``, where a rank waits for the others before it is a core."""

import os
import threading
from typing import Any

from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.upstream import patches


def install() -> None:
    patches.CONNECTING.wrap(_init_process_group)


def _init_process_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    rank, world = (_number(kwargs, name) for name in ("rank", "world_size"))
    connected = threading.Event()
    context = registry.current()
    if context is not None and world > 1 and not kwargs.keys() & {"store", "init_method"} and len(args) < 2:
        context.features.each(lambda feature: feature.on_connecting(rank, world, connected))
    try:
        return original(*args, **kwargs)
    finally:
        connected.set()


def _number(arguments: dict[str, Any], name: str) -> int:
    """Return the argument, or else the variable that torch takes in its place."""
    given = str(arguments.get(name, -1))
    text = given if given.isdecimal() else os.environ.get(name.upper(), "")
    return int(text) if text.isdecimal() else 0
