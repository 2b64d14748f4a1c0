"""What any job may ask of torch-xla. Nothing here imports it unasked, or starts its runtime in the main process."""

import contextlib
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

PJRT = "torch_xla._internal.pjrt"
_GOOGLE_PCI_VENDOR = "0x1ae0"
_SLICES = "MEGASCALE_NUM_SLICES"


def native() -> ModuleType:
    """Return torch-xla's extension module."""
    return sys.modules["torch_xla"]._XLAC


def runtime() -> ModuleType:
    """Return ``torch_xla.runtime``. To ask it anything before ``is_running()`` would start it."""
    return sys.modules["torch_xla.runtime"]


def is_running() -> bool:
    return PJRT in sys.modules and sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized()


def is_spmd() -> bool:
    return is_running() and runtime().is_spmd()


def is_worker() -> bool:
    """Whether one of torch-xla's launchers, or torchrun, has set this process up."""
    return PJRT in sys.modules and "PJRT_LOCAL_PROCESS_RANK" in os.environ


# Hosts


def has_tpu_chips() -> bool:
    if "torch_xla" not in sys.modules:  # importing it is slow and sets variables, so look for a reason first
        vendors = (path.read_text().strip() for path in Path("/sys/bus/pci/devices").glob("*/vendor"))
        if _GOOGLE_PCI_VENDOR not in vendors or not importlib.util.find_spec("torch_xla"):
            return False
    return _tpu().num_available_chips() > 0


def count_hosts() -> int:
    """Count the hosts of all slices. It may ask the cloud's metadata server, with no timeout."""
    return _tpu().num_tpu_workers() * int(os.environ.get(_SLICES) or _tpu().get_tpu_env().get(_SLICES) or 1)


def host_index() -> int:
    """Return this worker's host, counted over all slices.

    torch-xla's own asks the metadata server, or with ``TPU_SKIP_MDS_QUERY`` gives the number of the worker's process.
    """
    hosts = runtime().global_device_count() // runtime().local_device_count()
    in_slice = int(os.environ.get("CLOUD_TPU_TASK_ID", runtime().process_index())) // runtime().local_process_count()
    return in_slice + int(os.environ.get("MEGASCALE_SLICE_ID", 0)) * hosts // int(os.environ.get(_SLICES, 1))


def _tpu() -> ModuleType:
    return importlib.import_module("torch_xla._internal.tpu")


class DeviceWaits(threading.local):
    """Adds up the time that each thread waits for its device, which is where a quick core waits for a slow one."""

    seconds = 0.0

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Count the block as a wait. One inside another counts once."""
        before, start = self.seconds, time.monotonic()
        try:
            yield
        finally:
            self.seconds = before + time.monotonic() - start


device_waits = DeviceWaits()
