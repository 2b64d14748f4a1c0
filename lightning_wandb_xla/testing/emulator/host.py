"""Lays the CPU out like a TPU, under Lightning's real XLA strategy and torch-xla's real launcher."""

import atexit
import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.testing.emulator import host_call, torchrun, xla_collectives, xla_events, xla_topology
from lightning_wandb_xla.testing.emulator.collectives import CollectiveError
from lightning_wandb_xla.testing.emulator.core import Core
from lightning_wandb_xla.testing.emulator.device_time import Clock
from lightning_wandb_xla.testing.emulator.machine import TIMEOUT, Machine
from lightning_wandb_xla.testing.emulator.network import Network
from lightning_wandb_xla.util import xla

_installed: "Emulator | None" = None


def emulate(layout: str = "v3-8", *, first_core: int = 0, timeout: float = TIMEOUT, device_time: float = 0.0) -> None:
    """Make this process the launcher of an emulated TPU host. Call it before anything uses an XLA device.

    Args:
        layout: ``v2-8``, ``v3-8``, ``v4-8``, ``v5e-8``, or processes and threads such as ``2x2``.
        first_core: The position of the device that has ordinal 0.
        timeout: How many seconds a core waits in a collective for one that is alive and does not come.
        device_time: How many seconds each step's graph keeps its device busy.
    """
    install(Machine.of(layout, first_core=first_core, timeout=timeout, device_time=device_time))


def install(machine: Machine, folder: str | None = None) -> "Emulator":
    """Make this process part of an emulated TPU, whose sockets are in ``folder``.

    A second call only adds device time.
    """
    global _installed
    if _installed is None:
        require_torch_xla()
        if xla.is_running():
            raise RuntimeError("XLA has already started. Call emulate() before anything uses an XLA device.")
        _installed = Emulator(torchrun.place(machine) if torchrun.is_launcher() else machine, folder)
    elif _installed.machine.layout != machine.layout:
        raise RuntimeError("This process already emulates another layout. Use one process for each.")
    elif machine.device_time:
        _installed.configure(dataclasses.replace(_installed.machine, device_time=machine.device_time))
    return _installed


def require_torch_xla() -> None:
    if importlib.util.find_spec("torch_xla") is None:
        raise ModuleNotFoundError("The emulator needs torch-xla. Install this package with its `xla` extra.")


class Emulator:
    """This process's part of the TPU: a host's launcher, or a worker with its cores."""

    def __init__(self, machine: Machine, folder: str | None) -> None:
        self._folder, self._launches, self._is_timed = folder, 0, False
        self.process: int | None = None  # A worker's index, counted over all hosts.
        self._cores: dict[int, Core] = {}
        self._clocks: dict[int, Clock] = {}
        self.configure(machine)  # The variables come first, since to import torch-xla reads them.
        xla_topology.substitute(self)
        _forget_device_count()

    def configure(self, machine: Machine) -> None:
        self.machine = machine
        if self.process is None:
            os.environ.update(machine.variables())
        if machine.device_time and not self._is_timed and self._has_host_calls:
            self._is_timed = True
            host_call.prepare(machine.processes * machine.threads)
            xla_events.wait_without_the_gil()
            xla_events.before_backward(lambda device: self._clock(device).on_backward(self.machine.device_time))
            xla_events.around_sync(
                lambda device: self._clock(device).before_sync(self.machine.device_time),
                lambda device: self._clock(device).after_sync(),
            )
            atexit.register(_wait_at_exit, os.getpid())

    @functools.cached_property
    def _has_host_calls(self) -> bool:
        importlib.import_module("torch_xla")
        if reason := host_call.missing():
            warnings.warn(
                f"The emulator cannot call Python from a graph, since {reason}. So collectives run at once, a read on "
                "one core alone passes where a TPU would hang, and there is no device time.",
                stacklevel=1,
            )
        return reason is None

    def _clock(self, device: int) -> Clock:
        return self._clocks.setdefault(device, Clock(device))

    def launch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what the cores run in place of the function. The launcher calls it."""
        if torchrun.started_the_cores():
            raise RuntimeError("torchrun has already started the cores. Use torch_xla.launch, and not xmp.spawn.")
        return _Launch(self.machine, self._next_address(), self._has_host_calls, function)

    def _next_address(self) -> str:
        if self._folder is None:
            folder = torchrun.folder() if torchrun.is_launcher() else tempfile.mkdtemp(prefix="emulated-tpu-")
            self._folder = folder
            # Another process of torchrun's may still have a socket in the folder. The last one finds it empty.
            atexit.register(_remove_at_exit, os.getpid(), os.rmdir if torchrun.is_launcher() else shutil.rmtree, folder)
        self._launches += 1
        return os.path.join(self._folder, str(self._launches))

    def become_worker(self, local_rank: int, local_count: int) -> None:
        if self.process is not None:  # Each init_process_group under torchrun comes here.
            return
        self.process = self.machine.host * local_count + local_rank
        if self.machine.threads > 1:
            host_call.reuse_no_buffers()
        host_call.prepare(self.machine.threads)
        xla_events.wait_without_the_gil()
        xla_collectives.substitute(self._collective)
        xla_events.around_sync(lambda device: self._tell(device, Core.before_sync))
        xla_events.before_new_chain(lambda device: self._tell(device, Core.begin_chain))
        xla_events.after_read(lambda device: self._tell(device, Core.raise_error))
        if torchrun.started_the_cores():
            atexit.register(_leave_at_exit, self._start_core(self._next_address(), self._has_host_calls))

    def _tell(self, device: int, event: Callable[[Core], None]) -> None:
        if device in self._cores:
            event(self._cores[device])

    def _start_core(self, address: str, lazy: bool) -> Core:
        assert self.process is not None
        device, world = xla_events.current_device(), self.machine.world
        ordinal = self.machine.ordinal(self.process, device)
        self._cores[device] = Core(device, ordinal, world, Network(address, ordinal, world, self.machine.timeout), lazy)
        return self._cores[device]

    def run_core(self, address: str, lazy: bool, function: Callable[[], Any]) -> Any:
        if self.process is None:  # With nprocs=1 the launcher runs the function itself, on one device.
            return function()
        xla_events.read_in_turn()
        core = self._start_core(address, lazy)
        ordinal = self.machine.ordinal(self.process, xla_events.current_device())
        try:
            with examined(self.machine.evidence, Rank(ordinal, self.machine.world, 0, 0)):
                result = function()
        except BaseException as error:
            core.leave(error)
            raise
        core.leave(None)
        return result

    def _collective(self, name: str, tensors: list[Tensor], **settings: Any) -> list[Tensor]:
        if not tensors:
            return []
        devices = {tensor.device for tensor in tensors}
        if len(devices) > 1 or tensors[0].device.type != "xla" or tensors[0].device.index not in self._cores:
            raise ValueError(f"{name} needs tensors on the core's XLA device, and got {sorted(map(str, devices))}.")
        return self._cores[tensors[0].device.index].call(name, tensors, **settings)

    def memory_info(self) -> dict[str, int]:
        """Return a core's share of the process's memory, since XLA does not count its CPU buffers."""
        status = dict(re.findall(r"(VmRSS|VmHWM):\s*(\d+) kB", Path("/proc/self/status").read_text()))
        used, peak = (int(status[key]) * 1024 // int(os.environ["CPU_NUM_DEVICES"]) for key in ("VmRSS", "VmHWM"))
        return {"bytes_used": used, "bytes_limit": self.machine.memory_gib << 30, "peak_bytes_used": peak}

    def on_spmd(self) -> None:
        if self.machine.hosts > 1:
            warnings.warn(
                "Under SPMD an emulated host's mesh has only that host's devices, so the hosts exchange no tensors.",
                stacklevel=4,
            )


@dataclasses.dataclass
class _Launch:
    """A launched function. It brings the emulator along, since a spawned worker inherits nothing."""

    machine: Machine
    address: str
    lazy: bool
    function: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.machine, self.address, self.lazy, self.function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return install(self.machine).run_core(self.address, self.lazy, lambda: self.function(*args, **kwargs))


def _arrive(machine: Machine, *rest: Any) -> _Launch:
    """Install the emulator in a worker, before torch-xla sets it up. The main module may have used other settings."""
    install(machine).configure(machine)
    return _Launch(machine, *rest)


def _leave_at_exit(core: Core) -> None:
    try:
        core.leave(getattr(sys, "last_value", None))
    except CollectiveError as error:
        sys.stdout.flush()
        print(f"CollectiveError: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # An exit handler has no other way to set the exit code.


def _wait_at_exit(pid: int) -> None:
    """Wait for running graphs, which could not call an interpreter that is shutting down."""
    if os.getpid() == pid and xla.is_running():
        xla_events.wait_for()


def _remove_at_exit(pid: int, remove: Callable[[str], None], folder: str) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OSError):
            remove(folder)


def examined(evidence: str | None, rank: Rank) -> contextlib.AbstractContextManager[None]:
    if evidence is None:
        return contextlib.nullcontext()
    from lightning_wandb_xla.testing.emulator import diagnose

    return diagnose.examined(evidence, rank)


def _forget_device_count() -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        if module := sys.modules.get(f"{package}.accelerators.xla"):
            module.XLAAccelerator.auto_device_count.cache_clear()
            module.XLAAccelerator.is_available.cache_clear()
