"""Private names of torch-xla. Nothing here imports it unasked or starts its runtime in a launcher."""

import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from lightning_wandb_xla.upstream import patches, python, xla_waits

_PJRT = "torch_xla._internal.pjrt"
_GOOGLE_PCI_VENDOR = "0x1ae0"
_SLICES = "MEGASCALE_NUM_SLICES"
_core_hooks: list[Callable[[], None]] = []


def native() -> Any:
    """torch-xla's extension module."""
    return sys.modules["torch_xla"]._XLAC


def runtime() -> Any:
    """``torch_xla.runtime`` if it has been started, else None. Asking it anything earlier would start it."""
    return sys.modules["torch_xla"].runtime if _PJRT in sys.modules and native()._xla_runtime_is_initialized() else None


def is_spmd() -> bool:
    return runtime() is not None and runtime().is_spmd()


def is_spmd_on_several_hosts() -> bool:
    return is_spmd() and runtime().process_count() > 1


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
    """Count the hosts of all slices. It may ask the cloud's metadata server, with no timeout."""
    hosts = _tpu().num_tpu_workers()
    return hosts * int(os.environ.get(_SLICES) or _tpu().get_tpu_env().get(_SLICES) or 1)


def host_index() -> int:
    """Return this worker's host.

    In a worker, counted over all slices. torch-xla's own asks the metadata server, or with ``TPU_SKIP_MDS_QUERY`` gives
    the number of the worker's process.
    """
    hosts = runtime().global_device_count() // runtime().local_device_count()
    in_slice = int(os.environ.get("CLOUD_TPU_TASK_ID", runtime().process_index())) // runtime().local_process_count()
    return in_slice + int(os.environ.get("MEGASCALE_SLICE_ID", 0)) * hosts // int(os.environ.get(_SLICES, 1))


def _tpu() -> Any:
    return importlib.import_module("torch_xla._internal.tpu")


def holds(tensor: Any) -> bool:
    return tensor.is_xla


def wait_for_device() -> None:
    """Wait for the calling thread's device alone: a sibling's may be in a collective that is waiting for us."""
    with xla_waits.timed():
        native()._xla_wait_device_ops(native()._xla_real_devices([native()._xla_get_default_device()]))


def after_next_sync(hook: Callable[[], None]) -> None:
    sys.modules["torch_xla.core.xla_model"].add_step_closure(hook)


def line_that_syncs() -> object | None:
    """Return a value for the line that has called ``torch_xla.sync`` or ``mark_step``, if it is the script's own."""
    for frame in python.stack():
        package = python.module_of(frame).partition(".")[0]
        if package == "torch_xla" and frame.f_code.co_name not in ("sync", "mark_step", "wrapped", "wrapper"):
            return None
        if package not in ("torch_xla", "lightning_wandb_xla", "typing_extensions", "warnings"):
            return None if "-packages/" in frame.f_code.co_filename else (frame.f_code, frame.f_lineno)
    return None


def gather(data: bytes) -> list[bytes]:
    """Return every core's data, by a collective. Unlike Lightning's ``broadcast``, it pads data of unequal length."""
    import torch_xla.core.xla_model as xm

    return xm.rendezvous("lightning_wandb_xla", data)
