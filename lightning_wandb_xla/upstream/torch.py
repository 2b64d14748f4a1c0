"""Private names of torch."""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from lightning_wandb_xla.upstream import python

F = TypeVar("F", bound=Callable[..., Any])
_STORE_PIECE = 4 << 20  # the store refuses a value of 8 MiB


def spawn_index() -> int | None:
    """This process's index, if ``torch.multiprocessing.spawn`` started it. That launcher sets no variable."""
    target, args = python.child_task()
    return args[1] if getattr(target, "__module__", "") == "torch.multiprocessing.spawn" else None


def in_backward() -> bool:
    """Whether this is autograd's thread, which C++ starts with its device as the current one."""
    return torch._C._current_graph_task_id() != -1


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _store(name: str) -> tuple[Any, str]:
    # The store is no collective, so a rank that lacks our logger cannot hang the others. torchrun keeps it on restart.
    key = f"lightning_wandb_xla/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
    return dist.distributed_c10d._get_default_store(), key


def store_set(name: str, data: bytes) -> None:
    store, key = _store(name)
    starts = range(0, len(data), _STORE_PIECE)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", data[start : start + _STORE_PIECE])
    store.set(key, str(len(starts)))


def store_get(name: str) -> bytes | None:
    store, key = _store(name)
    if not store.check([key]):
        return None
    return b"".join(store.get(f"{key}/{number}") for number in range(int(store.get(key))))


def step_frames() -> list[FrameType]:
    """A frame for each ``optimizer.step`` that the caller is inside, innermost first."""
    return [frame for frame in python.stack() if python.module_of(frame) == "torch.optim.optimizer"]


def count_of_changes(tensor: torch.Tensor) -> int:
    """Return a number that most changes in place raise. That it stays the same proves nothing."""
    return tensor._version


def is_sharded(parameter: torch.Tensor) -> bool:
    """Whether this process holds only a part of it: DTensor, FSDP, XLA FSDP or DeepSpeed's ZeRO-3."""
    marks = ("placements", "_is_flat_param", "_fsdp_flattened", "_is_sharded", "ds_id")
    return any(hasattr(parameter, mark) for mark in marks)


def not_compiled(function: F) -> F:
    """Keep ``torch.compile`` from tracing into it. ``torch.compiler.disable`` would import the compiler."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(F, call)
