"""Lays the CPU out like a TPU, under Lightning's real XLA strategy and torch-xla's real launcher."""

import atexit
import dataclasses
import importlib.util
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import torch

from lightning_wandb_xla.testing.collectives import CollectiveError, Network
from lightning_wandb_xla.upstream import lightning, xla, xla_topology

#: Processes and threads a host, and torch-xla's name for the machine.
LAYOUTS = {"v2-8": (4, 2, "v2-8"), "v3-8": (4, 2, "v3-8"), "v4-8": (4, 1, "v4-8"), "v5e-8": (8, 1, "v5litepod-8")}
TIMEOUT = 120.0

_installed: "Emulator | None" = None
_core = threading.local()


def emulate(layout: str = "v3-8", *, first_core: int = 0, timeout: float = TIMEOUT) -> None:
    """Make this process the launcher of an emulated TPU host. Call it before anything uses an XLA device.

    Args:
        layout: ``v2-8``, ``v3-8``, ``v4-8``, ``v5e-8``, or processes and threads such as ``2x2``.
        first_core: The position of the device that has ordinal 0.
        timeout: How many seconds a core waits in a collective.
    """
    Emulator.of(layout, first_core=first_core, timeout=timeout).install()


@dataclasses.dataclass
class Emulator:
    processes: int
    threads: int
    accelerator: str
    hosts: int = dataclasses.field(default=1, compare=False)
    host: int = dataclasses.field(default=0, compare=False)
    first_core: int = dataclasses.field(default=0, compare=False)
    timeout: float = dataclasses.field(default=TIMEOUT, compare=False)
    folder: str = dataclasses.field(default="", compare=False)  # for the sockets; all hosts share it
    launches: int = dataclasses.field(default=0, compare=False)
    process: int | None = dataclasses.field(default=None, compare=False)  # counted over all hosts; None in a launcher

    @classmethod
    def of(cls, layout: str, **settings: Any) -> "Emulator":
        if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", layout):
            emulator = cls(int(match[1]), int(match[2]), "v3-8", **settings)
        elif layout in LAYOUTS:
            emulator = cls(*LAYOUTS[layout], **settings)
        else:
            raise ValueError(f"Unknown layout {layout!r}. Use {', '.join(LAYOUTS)}, or processes x threads as in 4x2.")
        if not 0 <= emulator.first_core < emulator.world:
            raise ValueError(f"There are {emulator.world} cores, so ordinal 0 cannot be at {emulator.first_core}.")
        if importlib.util.find_spec("torch_xla") is None:
            raise ModuleNotFoundError("The emulator needs torch-xla. Install this package with its `xla` extra.")
        return emulator

    @property
    def world(self) -> int:
        return self.hosts * self.processes * self.threads

    def install(self) -> None:
        global _installed
        if _installed is not None:
            if _installed != self:
                raise RuntimeError("This process already emulates another layout. Use one process for each.")
            return
        if xla.runtime() is not None:
            raise RuntimeError("XLA has already started. Call emulate() before anything uses an XLA device.")
        _installed = self
        if not self.folder:
            self.folder, pid = tempfile.mkdtemp(prefix="emulated-tpu-"), os.getpid()
            atexit.register(lambda: shutil.rmtree(self.folder, ignore_errors=True) if os.getpid() == pid else None)
        os.environ.update(
            PJRT_DEVICE="CPU",
            CPU_NUM_DEVICES=str(self.threads),
            TPU_SKIP_MDS_QUERY="1",  # torch-xla then reads the next three, and asks no metadata server
            TPU_ACCELERATOR_TYPE=self.accelerator,
            TPU_WORKER_ID=str(self.host),
            TPU_WORKER_HOSTNAMES=",".join(["localhost"] * self.hosts),
        )
        xla_topology.substitute(self)
        lightning.forget_device_count()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It travels with each launched function, since a spawned worker inherits nothing."""
        vars(self).update(state)
        self.install()

    def ordinal(self, device: int) -> int:
        return ((self.process or 0) * self.threads + device - self.first_core) % self.world

    def run_core(self, ordinal: int, function: Callable[[], Any]) -> Any:
        _core.network = Network(os.path.join(self.folder, str(self.launches)), ordinal, self.world, self.timeout)
        error = None
        try:
            return function()
        except BaseException as caught:
            error = caught
            raise
        finally:
            _core.network.close(error)

    def all_reduce(self, kind: str, inputs: Any, scale: float, groups: Any) -> Any:
        if not hasattr(_core, "network"):
            raise CollectiveError("The emulator runs collectives only in a core's own thread.")
        tensors = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        with torch.no_grad():
            sums = _core.network.all_reduce(kind, xla.read(tensors), groups)
            scaled = (one if scale == 1 else (one * scale).to(one.dtype) for one in sums)
            results = [one.to(tensor.device) for one, tensor in zip(scaled, tensors, strict=True)]
            if isinstance(inputs, torch.Tensor):
                return results[0]
            for tensor, result in zip(tensors, results, strict=True):
                tensor.copy_(result)
        return inputs
