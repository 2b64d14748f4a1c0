"""Which core the caller is.

A PJRT thread is recognised by its call stack, so it does not matter how late we first see it. A thread that it starts
from then on, a process that it forks, and autograd's thread for its device belong to the same core. A thread that was
started earlier belongs to none.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from lightning_wandb_xla.upstream import python, torch, xla

_MARK = "_lightning_wandb_xla_core"


class Core(NamedTuple):
    ordinal: int
    world: int | None  # None: not known, but there may be others
    local: int
    host: int
    has_other_hosts: bool = False


#: For a caller that is no core, wherever it counts as the only one.
ONLY_CORE = Core(0, 1, 0, 0)
#: Called in a PJRT thread as it leaves, with its exception if it has one.
on_thread_exit: list[Callable[[BaseException | None], None]] = []
#: The ordinals of the PJRT threads that this process has seen.
seen: set[int] = set()
_forked_from_a_core = False


def thread_core() -> Core | None:
    """The core of a PJRT thread, or of something that one started."""
    thread = threading.current_thread()
    if mark := getattr(thread, _MARK, None):
        return mark[0]
    if (task := xla.core_task()) is None:
        return _device_core() if seen and torch.in_backward() else None
    core = _device_core()
    setattr(thread, _MARK, (core, os.getpid()))
    seen.add(core.ordinal)
    python.before_thread_start(_inherit)
    task.add_done_callback(_leave)
    return core


def _device_core() -> Core:
    runtime = xla.runtime()
    ordinal, world = runtime.global_ordinal(), runtime.global_device_count()
    return Core(ordinal, world, runtime.local_ordinal(), xla.host_index(), world != runtime.local_device_count())


def _inherit(thread: threading.Thread) -> None:
    setattr(thread, _MARK, getattr(threading.current_thread(), _MARK, None))


def _leave(task: Future[Any]) -> None:
    try:
        for hook in on_thread_exit:
            hook(task.exception())
    finally:
        setattr(threading.current_thread(), _MARK, None)  # the pool may give this thread another device


def process_core() -> Core | None:
    """What XLA, ``torch.distributed`` or ``torch.multiprocessing.spawn`` says of this process."""
    if _forked_from_a_core:
        return None
    if core := xla_process_core():
        return core
    index = torch.spawn_index()
    if torch.in_process_group():
        local = int(os.environ.get("LOCAL_RANK", index or 0))
        host = int(os.environ.get("NODE_RANK", os.environ.get("GROUP_RANK", 0)))
        world = dist.get_world_size()
        spans = (
            os.environ.get("LOCAL_WORLD_SIZE", str(world)) != str(world) or os.environ.get("SLURM_NNODES", "1") != "1"
        )
        return Core(dist.get_rank(), world, local, host, spans)
    return None if index is None else Core(int(os.environ.get("RANK", index)), None, index, 0)


def forked() -> None:
    """Note that this process is a fork. It inherits its parent's process group, but is not that core."""
    global _forked_from_a_core
    _forked_from_a_core = torch.in_process_group() or torch.spawn_index() is not None


def xla_process_core() -> Core | None:
    """A process that is one XLA core as a whole: one of torchrun's, or under SPMD, a host."""
    if (runtime := xla.runtime()) is None or _forked_from_a_core:
        return None
    if runtime.is_spmd():  # every host has XLA ordinal 0
        host, hosts = runtime.process_index(), runtime.process_count()
        return Core(host, hosts, 0, host, hosts > 1)
    return _device_core() if xla.in_worker() and not python.in_child() else None


def strategy_core(strategy: Any) -> Core:
    """The caller's core, once a Lightning strategy has set up its environment."""
    names = ("global_rank", "world_size", "local_rank", "node_rank", "num_nodes")
    ordinal, world, local, host, hosts = (getattr(strategy, name, 0) for name in names)
    return thread_core() or xla_process_core() or Core(ordinal, world, local, host, hosts > 1)


def is_helper_process() -> bool:
    """Whether this is a DataLoader worker, or a process that a PJRT thread forked."""
    mark = getattr(threading.current_thread(), _MARK, None)
    return get_worker_info() is not None or (mark is not None and mark[1] != os.getpid())


def thread_ordinal() -> int:
    """Tells the cores of one process apart. It is 0 outside a PJRT thread."""
    return core.ordinal if (core := thread_core()) else 0


def is_only_core() -> bool:
    return (thread_core() or process_core() or ONLY_CORE).world == 1
