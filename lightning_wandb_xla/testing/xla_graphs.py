"""Reads which graphs a core has run from torch-xla's debugging log. It works on a real TPU too."""

import os
import re
import sys
from pathlib import Path


def record_in_forks(folder: Path) -> None:
    """Have each forked worker log its graphs to a file of its own. An emulated one numbers its devices from 0."""
    os.register_at_fork(
        after_in_child=lambda: os.environ.update(XLA_SAVE_TENSORS_FILE=str(folder / f"graphs-{os.getpid()}"))
    )


def so_far() -> list[str]:
    """The hashes of the graphs that the calling thread's device has been given, in order."""
    native = sys.modules["torch_xla"]._XLAC
    (device,) = native._xla_real_devices([native._xla_get_default_device()])
    log = Path(f"{os.environ['XLA_SAVE_TENSORS_FILE']}.{device.partition(':')[2]}")
    return re.findall(r"Graph Hash: (\w+)", log.read_text()) if log.exists() else []
