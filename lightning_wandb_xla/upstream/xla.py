"""Private names of torch-xla. Nothing here imports it unasked or starts its runtime in a launcher."""

import collections
import contextlib
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from lightning_wandb_xla import deadline
from lightning_wandb_xla.upstream import patches, python

_PJRT = "torch_xla._internal.pjrt"
_GOOGLE_PCI_VENDOR = "0x1ae0"
_SLICES = "MEGASCALE_NUM_SLICES"
#: By thread, so that counting needs no lock.
_background_reads: collections.Counter[int] = collections.Counter()
_core_hooks: list[Callable[[], None]] = []


def _native() -> Any:
    return sys.modules["torch_xla"]._XLAC


def runtime() -> Any:
    """``torch_xla.runtime`` if it has been started, else None. Asking it anything earlier would start it."""
    return (
        sys.modules["torch_xla"].runtime if _PJRT in sys.modules and _native()._xla_runtime_is_initialized() else None
    )


def is_spmd() -> bool:
    return runtime() is not None and runtime().is_spmd()


def in_worker() -> bool:
    return _PJRT in sys.modules and "PJRT_LOCAL_PROCESS_RANK" in os.environ


def core_task() -> Future[Any] | None:
    """If the caller is a PJRT thread, the future that will hold how its function ended."""
    if _PJRT not in sys.modules or not threading.current_thread().name.startswith("ThreadPoolExecutor"):
        return None
    return python.pool_task(_PJRT, "_thread_fn")


def before_core_starts(hook: Callable[[], None]) -> None:
    """In a worker: call ``hook`` in each PJRT thread, before the user's function. Unpickling happens earlier."""
    if not python.in_child() or hook in _core_hooks:
        return
    _core_hooks.append(hook)

    def call(original: Any, spawned: Any) -> Any:
        for each in _core_hooks:
            each()
        return original(spawned)

    patches.CORE_START.wrap(call)


def has_tpu_chips() -> bool:
    if "torch_xla" not in sys.modules:  # importing it is slow and sets variables, so look for a reason first
        vendors = (path.read_text().strip() for path in Path("/sys/bus/pci/devices").glob("*/vendor"))
        if _GOOGLE_PCI_VENDOR not in vendors or not importlib.util.find_spec("torch_xla"):
            return False
    return _tpu().num_available_chips() > 0


def count_hosts() -> int:
    """Of all slices. May ask the cloud's metadata server, with no timeout."""
    hosts = _tpu().num_tpu_workers()
    return hosts * int(os.environ.get(_SLICES) or _tpu().get_tpu_env().get(_SLICES) or 1)


def host_index() -> int:
    """In a worker, counted over all slices.

    torch-xla's own asks the metadata server, or with ``TPU_SKIP_MDS_QUERY`` gives the number of the worker's process.
    """
    hosts = runtime().global_device_count() // runtime().local_device_count()
    in_slice = int(os.environ.get("CLOUD_TPU_TASK_ID", runtime().process_index())) // runtime().local_process_count()
    return in_slice + int(os.environ.get("MEGASCALE_SLICE_ID", 0)) * hosts // int(os.environ.get(_SLICES, 1))


def _tpu() -> Any:
    return importlib.import_module("torch_xla._internal.tpu")


def can_defer() -> bool:
    names = ("_get_xla_tensor_debug_info", "_xla_get_cpu_tensors", "_xla_sync_multi", "_xla_step_marker")
    return all(hasattr(_native(), name) for name in names)


def holds(tensor: Any) -> bool:
    return tensor.is_xla


def is_computed(tensor: torch.Tensor) -> bool:
    """Whether reading it runs no graph. ``_check_tensor_need_materialization`` says so of a clone too, wrongly."""
    return "XLAData: None" not in _native()._get_xla_tensor_debug_info(tensor)


def is_filled(tensor: torch.Tensor) -> bool:
    """False for an output of a graph that failed. Reading one would abort the process."""
    info = _native()._get_xla_tensor_debug_info(tensor)
    return "Data Handle: None" not in info and "NumShards: 0" not in info


def raise_device_error(computed: torch.Tensor) -> None:
    """Wait until the device has accepted every graph so far, but not until it has run them. Raises if one failed."""
    inspect.unwrap(_native()._xla_sync_multi)([computed], devices=[], wait=False)  # it has nothing to compute


def read(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy to the host in one transfer, without the GIL."""
    _background_reads[threading.get_ident()] += deadline.in_background()
    return _native()._xla_get_cpu_tensors(list(tensors))


def background_reads() -> int:
    """How many of those our own threads have begun."""
    return sum(list(_background_reads.values()))


def compute(tensors: Sequence[torch.Tensor]) -> None:
    """Start these tensors' own graph, and leave everything else pending."""
    _native()._xla_sync_multi(list(tensors), devices=[], wait=False)


def sync() -> None:
    sys.modules["torch_xla"].sync()


def wait_for_device() -> None:
    """For the calling thread's device alone: a sibling's may be in a collective that is waiting for us."""
    _native()._xla_wait_device_ops(_native()._xla_real_devices([_native()._xla_get_default_device()]))


def after_next_sync(hook: Callable[[], None]) -> None:
    sys.modules["torch_xla.core.xla_model"].add_step_closure(hook)


def compile_count() -> int:
    """How many graphs this process has compiled."""
    return (_native()._xla_counter_value("UncachedCompile") or 0) if runtime() else 0


def around_sync(unread: Callable[[], torch.Tensor | None]) -> None:
    """Call ``unread`` before each sync. It gives a tensor that another thread is about to read, if there is one.

    A graph starts in the background, and an error in that goes to whichever thread next waits for the device. So while
    another thread may be the next, the caller waits for its graph to start, which gives it the error as well.
    """

    def sync(original: Any, *args: Any, **kwargs: Any) -> Any:
        if (tensor := unread()) is None or kwargs.get("wait", True):
            return original(*args, **kwargs)
        try:
            return original(*args, **{**kwargs, "wait": True})
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # the device keeps a copy, which would be raised a second time
                raise_device_error(tensor)
            raise

    patches.SYNC.wrap(sync)
    patches.PARTIAL_SYNC.wrap(sync)


def gather(data: bytes) -> list[bytes]:
    """A collective. Unlike Lightning's ``broadcast``, it pads data of unequal length."""
    import torch_xla.core.xla_model as xm

    return xm.rendezvous("lightning_wandb_xla", data)
