"""Counts the ranks that have come to ``init_process_group``, once that is slow. A healthy start never does."""

import math
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore

from lightning_wandb_xla.job.store import restart_count, store_key
from lightning_wandb_xla.util.patch import Patches

#: The most seconds that a rank waits before it enters itself in the count.
_PATIENCE = 10.0
patches = Patches()
#: While this process is in ``init_process_group`` and the environment names the store: its arguments, the
#: variables that torch takes in their place, when it began, and our own connection.
_call: dict[str, Any] = {}


@patches.wrap(
    "torch.distributed", ":init_process_group", why="It waits for the other ranks, and does not say who is missing."
)
def _init_process_group(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    global _call
    if len(args) < 2 and not kwargs.keys() & {"store", "init_method"} and "MASTER_PORT" in os.environ:
        _call = {name.lower(): value for name, value in os.environ.items()} | kwargs | {"began_at": time.monotonic()}
    try:
        original(*args, **kwargs)
    finally:
        _call = {}


def count_arrivals(stall_timeout: float) -> str | None:
    """Once this process has waited for a while, enter it in the store that it connects to, and say who else has."""
    call, key = _call, store_key(f"arrived-{restart_count()}")
    if time.monotonic() < call.get("began_at", math.inf) + min(stall_timeout / 4, _PATIENCE):
        return None
    host, port, world_size = call["master_addr"], int(call["master_port"]), int(call["world_size"])
    try:
        if "our store" not in call:
            socket.create_connection((host, port), 1).close()  # torch's client would print its retries
            call["our store"] = TCPStore(host, port, timeout=timedelta(seconds=5), wait_for_workers=False)
            call["our store"].add(key, 1)
        arrived = call["our store"].add(key, 0)
    except (OSError, RuntimeError):
        return (
            f"rank {call['rank']} of {world_size} finds no one at {host}:{port}, so rank 0 has not arrived or that"
            " address is wrong"
        )
    if arrived >= world_size:
        return f"all {world_size} ranks have arrived at {host}:{port}, but cannot connect to each other"
    verb = "has" if arrived == 1 else "have"
    return (
        f"{arrived} of {world_size} ranks {verb} arrived at {host}:{port}; check that the cluster starts as many tasks"
        " as devices times num_nodes"
    )
