"""Makes this process a part of an emulated TPU: a host's main process, or a worker with its ranks.

torch-xla then counts chips, devices and hosts as it does on a TPU.
"""

import atexit
import contextlib
import dataclasses
import importlib.util
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from lightning_wandb_xla import loop
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.testing.emulator import device, device_time, host_call, machine
from lightning_wandb_xla.testing.emulator.collectives import CollectiveError
from lightning_wandb_xla.testing.emulator.device import EmulatedRank
from lightning_wandb_xla.testing.emulator.machine import Machine
from lightning_wandb_xla.util import process, xla
from lightning_wandb_xla.util.patch import FABRICS, Patches, wrapped

patches = Patches()
_is_installed = False
_tpu: Machine
#: A worker's index, counted over all hosts.
_worker: int | None = None
_launches = itertools.count()


def emulate(
    layout: str = "v3-8", *, first_core: int = 0, timeout: float = Machine.timeout, device_time: float = 0.0
) -> None:
    """Make this process the main process of an emulated TPU host. Call it before anything uses an XLA device.

    Args:
        layout: ``v2-8``, ``v3-8``, ``v4-8``, ``v5e-8``, or processes and threads such as ``2x2``.
        first_core: The position of the device that has ordinal 0.
        timeout: How many seconds a core waits in a collective for one that is alive and does not come.
        device_time: How many seconds each step's graph keeps its device busy.
    """
    install(Machine.of(layout, first_core=first_core, timeout=timeout, device_time=device_time))


def install(tpu: Machine) -> Machine:
    """Make this process a part of the machine, and return that as it sees it. A second call only adds device time."""
    global _is_installed
    if not _is_installed:
        require_torch_xla()
        if xla.is_running():
            raise RuntimeError("XLA has already started. Call emulate() before anything uses an XLA device.")
        _configure(machine.place(tpu))
        _substitute_topology()
        _is_installed = True
    elif _tpu.layout != tpu.layout:
        raise RuntimeError("This process already emulates another layout. Use one process for each.")
    elif tpu.device_time:
        _configure(dataclasses.replace(_tpu, device_time=tpu.device_time))
    return _tpu


def require_torch_xla() -> None:
    if not importlib.util.find_spec("torch_xla"):
        raise ModuleNotFoundError("The emulator needs torch-xla. Install this package with its `xla` extra.")


def _configure(tpu: Machine) -> None:
    global _tpu
    _tpu = tpu
    if _worker is None:
        os.environ.update(tpu.variables())  # they come first, since to import torch-xla reads them
    host_call.find_registry()
    device_time.set_seconds(tpu.device_time, tpu.devices)


# The topology


def _substitute_topology() -> None:
    from torch_xla import runtime
    from torch_xla._internal import tpu
    from torch_xla.experimental import plugins

    class Plugin(plugins.DevicePlugin):
        def physical_chip_count(self) -> int:
            return _tpu.processes

        def host_index(self) -> int:
            return tpu.worker_id()

        def configure_single_process(self) -> None:
            os.environ["CPU_NUM_DEVICES"] = "1"

        def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
            os.environ["CPU_NUM_DEVICES"] = str(_tpu.threads)
            # A TPU's worker sets this too, and from then on torch-xla takes it for the index of the host.
            os.environ.setdefault("CLOUD_TPU_TASK_ID", str(tpu.worker_id() * local_world_size + local_rank))
            # After a fork, torch rebuilds its autograd engine on first use and without a lock. Do that in one thread.
            torch.autograd.Variable._execution_engine.is_checkpoint_valid()  # type: ignore[attr-defined]
            if _worker is None:  # each init_process_group under torchrun comes here
                _become_worker(_tpu.host * local_world_size + local_rank)

    # torch-xla has a plugin interface for topologies, but turns it off for the CPU.
    plugins._plugin_registry["CPU"] = Plugin()
    plugins.using_dynamic_plugins = lambda: True
    # These look at the PCI bus, or at the name of the accelerator, which a layout such as 2x1 does not have.
    tpu.num_available_chips = lambda: _tpu.processes
    tpu.num_logical_cores_per_chip = lambda: _tpu.threads
    # This one refuses the CPU.
    runtime.get_master_ip = lambda: "localhost"
    native = xla.native()
    _renumber(native, "_xla_get_default_device_ordinal", _global_rank)
    _renumber(native, "_xla_get_device_ordinal", _global_rank)
    for name in ("global_device_count", "global_runtime_device_count"):
        _renumber(runtime, name, lambda _: _tpu.world_size)
    _renumber(native, "_xla_get_process_index", lambda _: _worker, lambda _: _tpu.host)
    _renumber(native, "_xla_get_num_processes", lambda _: _tpu.hosts * _tpu.processes, lambda _: _tpu.hosts)
    patches.apply()
    for package in FABRICS:  # Lightning may have counted the devices already
        module = sys.modules.get(f"{package}.accelerators.xla")
        if module:
            module.XLAAccelerator.auto_device_count.cache_clear()
            module.XLAAccelerator.is_available.cache_clear()


def _renumber(
    owner: ModuleType, name: str, in_worker: Callable[[int], object], alone: Callable[[int], object] = int
) -> None:
    """Correct a count or an index, since each process's CPU client believes that there is no other."""

    def answer(original: Callable[..., int], *args: object) -> object:
        own = original(*args)  # it starts the runtime, as on a TPU
        return alone(own) if _worker is None else in_worker(own)

    setattr(owner, name, wrapped(getattr(owner, name), answer))


def _global_rank(index: int) -> int:
    """Return the rank of one of this worker's devices."""
    return _tpu.global_rank(_worker, index)  # type: ignore[arg-type]


@patches.wrap("torch_xla", ":_XLAC._xla_memory_info", why="The CPU client keeps no figures.")
def _memory_info(original: Callable[[str], dict[str, int]], name: str) -> dict[str, int]:
    """Return a device's share of the process's memory. Under SPMD the original refuses, on a TPU too."""
    if xla.runtime().is_spmd():
        return original(name)
    sizes = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())
    peak, used = (int(size) * 1024 // int(os.environ["CPU_NUM_DEVICES"]) for size in sizes)
    return {"bytes_used": used, "bytes_limit": _tpu.memory_gib << 30, "peak_bytes_used": peak}


@patches.wrap("torch_xla", "runtime:use_spmd", why="The CPU client knows no other host.")
def _use_spmd(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    if _tpu.hosts > 1:
        warnings.warn(
            "Under SPMD an emulated host's mesh has only that host's devices, so the hosts exchange no tensors.",
            stacklevel=4,
        )
    original(*args, **kwargs)


# Workers


@patches.wrap(xla.PJRT, ":_SpawnFn.__init__", why="Every launcher ends here, even one imported before the emulator.")
def _launch(
    original: Callable[..., None], spawned: object, function: Callable[..., object], *args: object, **kwargs: object
) -> None:
    if machine.torchrun_started_ranks():
        raise RuntimeError("torchrun has already started the cores. Use torch_xla.launch, and not xmp.spawn.")
    original(spawned, _Launched(_tpu, _next_address(), function), *args, **kwargs)


@dataclasses.dataclass
class _Launched:
    """A function for each rank to run. It brings the emulator along, since a spawned worker inherits nothing."""

    tpu: Machine
    address: str
    function: Callable[..., object]

    def __setstate__(self, state: dict[str, object]) -> None:
        """Install the emulator in a worker, before torch-xla sets it up. The main module may have other settings."""
        vars(self).update(state)
        install(self.tpu)
        _configure(self.tpu)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if _worker is None:  # with nprocs=1 the main process runs the function itself, on one device
            return self.function(*args, **kwargs)
        device.read_in_turn()
        if _tpu.device_time:
            loop.listen(device_time.Clock())
        rank = _start_rank(self.address)
        try:
            with examined(Rank(rank.global_rank, _tpu.world_size, 0, 0)):
                result = self.function(*args, **kwargs)
        except BaseException as error:
            rank.leave(error)
            raise
        rank.leave(None)
        return result


def _become_worker(index: int) -> None:
    global _worker
    _worker = index
    if _tpu.threads > 1:
        # One device's wait for a reused buffer may hold up another on its way to the same collective, for ever.
        os.environ.setdefault("XLA_ENABLE_PARAM_ALIASING", "0")
    host_call.prepare(_tpu.threads)
    device.take_over_collectives()
    if machine.torchrun_started_ranks():
        atexit.register(_leave_at_exit, _start_rank(_next_address()))


def _start_rank(address: str) -> EmulatedRank:
    return EmulatedRank(address, _global_rank(host_call.device_index()), _tpu)


def _leave_at_exit(rank: EmulatedRank) -> None:
    try:
        rank.leave(process.uncaught_error())
    except CollectiveError as error:
        sys.stdout.flush()
        print(f"CollectiveError: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # an exit handler has no other way to set the exit code


def examined(rank: Rank) -> contextlib.AbstractContextManager[None]:
    """With ``--diagnose``, examine the calling thread within the block."""
    if not _tpu.evidence:
        return contextlib.nullcontext()
    from lightning_wandb_xla.testing.emulator import diagnose

    return diagnose.examined(_tpu.evidence, rank)


def _next_address() -> str:
    """Return how the names of one launch's sockets begin."""
    return f"emulated-tpu-{_tpu.job or process.unique_name(os.getpid())}-{next(_launches)}"
