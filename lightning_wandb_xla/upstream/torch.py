"""Private names of torch."""

import datetime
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


def restart_count() -> str:
    """Return how often this node's torchrun has restarted. Its store outlives that, and other nodes may count less."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def store_key(name: str) -> str:
    return f"lightning_wandb_xla/{name}"


def default_store() -> Any:
    """Return the process group's store, or None. It is no collective, so a rank without our logger hangs no other."""
    try:
        return dist.distributed_c10d._get_default_store()
    except (ValueError, KeyError):  # another thread may be destroying the group
        return None


def own_store() -> Any:
    """Return a new connection to that store, or None. torch has had those since 2.8."""
    store = default_store()
    return store.clone() if hasattr(store, "clone") else None


def _store(name: str) -> tuple[Any, str]:
    return default_store(), store_key(name)


def store_at(host: str, port: int) -> Any:
    """Connect to a store that may still be waiting for its ranks. We do not count as one of those."""
    return dist.TCPStore(host, port, timeout=datetime.timedelta(seconds=5), wait_for_workers=False)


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
    """Whether this process holds only a part of it: DTensor, FSDP, XLA FSDP, ZeRO-3 or Megatron."""
    marks = ("placements", "_is_flat_param", "_fsdp_flattened", "_is_sharded", "ds_id")
    return any(hasattr(parameter, mark) for mark in marks) or getattr(parameter, "tensor_model_parallel", False)


def is_dtensor(tensor: Any) -> bool:
    """XLA's own subclass does not count, since SPMD has other means. To import the class would take long."""
    return hasattr(tensor, "placements") and not tensor.is_xla


def has_compiled() -> bool:
    """Whether ``torch.compile`` has been at work in this process."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0


def change_modes(change: Callable[[list[Any]], list[Any]]) -> None:
    """Rearrange the calling thread's ``TorchFunctionMode`` objects, of which the outermost comes first.

    A ``with`` block would not do, since it must end inside the script's own. torch needs its default device outermost.
    """
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    for mode in sorted(change(modes), key=lambda mode: type(mode).__name__ != "DeviceContext"):
        torch.overrides._push_mode(mode)


def not_compiled(function: F) -> F:
    """Keep ``torch.compile`` from tracing into it. ``torch.compiler.disable`` would import the compiler."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return cast(F, call)
