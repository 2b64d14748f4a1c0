"""Which rank and host the caller is. It loads neither torch nor torch-xla.

A PJRT thread is recognised by its call stack, so it does not matter how late we first see it. A thread that it starts
from then on, a process that it forks, and autograd's thread for its device have the same rank. A thread that was
started earlier has none.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from lightning_wandb_xla.util import frames, process, threads, xla
from lightning_wandb_xla.util.patch import Patches
from lightning_wandb_xla.util.timeouts import timeouts


class Rank(NamedTuple):
    """One replica of the job: a process, or a PJRT thread."""

    global_rank: int
    #: None if it is not known, but there may be other ranks.
    world_size: int | None
    local_rank: int
    node_rank: int
    has_other_hosts: bool = False

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0


#: For a caller that has no rank, wherever it counts as the only one.
SINGLE_RANK = Rank(0, 1, 0, 0)

# PJRT threads

#: Each is called in a PJRT thread before the user's function, once ``worker_patches`` are applied.
on_thread_start: list[Callable[[], None]] = []
#: Each is called in a PJRT thread as it leaves, with its exception if it has one.
on_thread_exit: list[Callable[[BaseException | None], None]] = []
#: The global ranks of the PJRT threads that this process has seen.
seen_threads: set[int] = set()
worker_patches = Patches()
_thread_patches = Patches()
#: An attribute of a thread, which holds its rank and the process in which that was found.
_MARK = "_lightning_wandb_xla_rank"


@worker_patches.wrap(xla.PJRT, ":_SpawnFn.__call__", why="No hook runs in a core before the user's code.")
def _start_core(original: Callable[[object], object], spawned: object) -> object:
    for hook in on_thread_start:
        hook()
    return original(spawned)


@_thread_patches.wrap("threading", ":Thread.start", why="A thread does not know which core started it.")
def _start_thread(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    setattr(thread, _MARK, getattr(threading.current_thread(), _MARK, None))
    original(thread)


def thread_rank() -> Rank | None:
    """Return the rank of a PJRT thread, or of something that one started."""
    thread = threading.current_thread()
    mark = getattr(thread, _MARK, None)
    if mark:
        return mark[0]
    task = thread.name.startswith("ThreadPoolExecutor") and _pjrt_task()
    if task:
        rank = _device_rank()
        setattr(thread, _MARK, (rank, os.getpid()))
        seen_threads.add(rank.global_rank)
        _thread_patches.apply()
        task.add_done_callback(_leave)
        return rank
    # C++ starts autograd's thread with its device as the current one.
    if seen_threads and sys.modules["torch"]._C._current_graph_task_id() != -1:
        return _device_rank()
    return None


def thread_key() -> int:
    """Return a number that tells the ranks of one process apart: a PJRT thread's global rank, or else 0."""
    return (thread_rank() or SINGLE_RANK).global_rank


def _pjrt_task() -> Future[object] | None:
    """Return the future of the PJRT function that the caller is in. Nothing else tells how that function ends."""
    is_inside = False
    for frame in frames.outwards():
        module = frames.module_of(frame)
        is_inside |= module == xla.PJRT and frame.f_code.co_name == "_thread_fn"
        if is_inside and module == "concurrent.futures.thread" and hasattr(frame.f_locals.get("self"), "future"):
            return frame.f_locals["self"].future
    return None


def _device_rank() -> Rank:
    runtime = xla.runtime()
    world_size = runtime.global_device_count()
    has_other_hosts = world_size != runtime.local_device_count()
    return Rank(runtime.global_ordinal(), world_size, runtime.local_ordinal(), xla.host_index(), has_other_hosts)


def _leave(task: Future[object]) -> None:
    try:
        for hook in on_thread_exit:
            hook(task.exception())
    finally:
        setattr(threading.current_thread(), _MARK, None)  # the pool may give this thread another device


def is_helper_process() -> bool:
    """Whether this is a DataLoader worker, or a process that a PJRT thread forked."""
    mark = getattr(threading.current_thread(), _MARK, None)
    is_forked_from_thread = mark is not None and mark[1] != os.getpid()
    return is_forked_from_thread or sys.modules["torch"].utils.data.get_worker_info() is not None


# Processes

_is_forked_from_a_rank = False


def note_fork() -> None:
    """Note that this process is a fork. It inherits its parent's process group, but is not that rank."""
    global _is_forked_from_a_rank
    _is_forked_from_a_rank = in_process_group() or process.spawn_index() is not None


def in_process_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def xla_process_rank() -> Rank | None:
    """Return the rank of a process that is one XLA rank as a whole: one of torchrun's, or under SPMD, a host."""
    if not xla.is_running() or _is_forked_from_a_rank:
        return None
    if xla.is_spmd():  # every host has XLA ordinal 0
        host, hosts = xla.runtime().process_index(), xla.runtime().process_count()
        return Rank(host, hosts, 0, host, hosts > 1)
    if xla.is_worker() and not process.is_child():
        return _device_rank()
    return None


def process_rank() -> Rank | None:
    """Return what XLA, ``torch.distributed`` or ``torch.multiprocessing.spawn`` says of this process."""
    rank, index, variables = xla_process_rank(), process.spawn_index(), os.environ
    if rank or _is_forked_from_a_rank:
        return rank
    if in_process_group():
        dist = sys.modules["torch.distributed"]
        world_size = dist.get_world_size()
        local_rank = int(variables.get("LOCAL_RANK", index or 0))
        node_rank = int(variables.get("NODE_RANK", variables.get("GROUP_RANK", 0)))
        are_all_here = variables.get("LOCAL_WORLD_SIZE", str(world_size)) == str(world_size)
        has_other_hosts = not are_all_here or variables.get("SLURM_NNODES", "1") != "1"
        return Rank(dist.get_rank(), world_size, local_rank, node_rank, has_other_hosts)
    if index is None:
        return None
    return Rank(int(variables.get("RANK", index)), None, index, 0)


def current_rank() -> Rank | None:
    """Return the caller's rank, as far as it is known without a Lightning strategy."""
    return thread_rank() or process_rank()


def strategy_rank(strategy: object) -> Rank:
    """Return the caller's rank, once a Lightning strategy has set up its environment."""
    names = ("global_rank", "world_size", "local_rank", "node_rank", "num_nodes")
    global_rank, world_size, local_rank, node_rank, hosts = (getattr(strategy, name, 0) for name in names)
    return thread_rank() or xla_process_rank() or Rank(global_rank, world_size, local_rank, node_rank, hosts > 1)


# Before any strategy exists

_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK"),
    *("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK"),
)


def has_nonzero_rank_variable() -> bool:
    return any(os.environ.get(name, "").lstrip("0") for name in _RANK_VARIABLES)


@functools.cache
def may_be_pod() -> bool:
    """Whether this is a TPU host that has peers, or that cannot find out in time. Rank 0 may be on any of them."""
    if not xla.has_tpu_chips():
        return False
    hosts = threads.start_task(xla.count_hosts)
    return not threads.wait(hosts, timeouts.count_hosts) or hosts.exception() is not None or hosts.result() != 1


def has_world_size_variable() -> bool:
    """Whether a launcher such as torchrun has said that the job has several ranks."""
    return os.environ.get("WORLD_SIZE", "1") != "1"


def may_have_peers() -> bool:
    """Whether another main process may create the run. On a TPU, torchrun's rank 0 need not have XLA's ordinal 0."""
    is_torchrun_on_tpu = has_world_size_variable() and xla.has_tpu_chips()
    return has_nonzero_rank_variable() or is_torchrun_on_tpu or may_be_pod()
