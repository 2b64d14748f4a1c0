"""Makes torch-xla count chips, devices and hosts as it does on a TPU."""

import os
from collections.abc import Callable
from typing import Any, Protocol

import torch

from lightning_wandb_xla.util.patch import wrapped


class Host(Protocol):
    """What the substitutes ask the emulator."""

    @property
    def machine(self) -> Any: ...
    @property
    def process(self) -> int | None: ...
    def become_worker(self, local_rank: int, local_count: int) -> None: ...
    def launch(self, function: Callable[..., Any]) -> Callable[..., Any]: ...
    def memory_info(self) -> dict[str, int]: ...
    def on_spmd(self) -> None: ...


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Wrap a function for good: an emulated process never becomes a plain one again."""
    setattr(owner, name, wrapped(getattr(owner, name), replacement))


def substitute(host: Host) -> None:
    import torch_xla
    from torch_xla import runtime
    from torch_xla._internal import pjrt, tpu
    from torch_xla.experimental import plugins

    native = torch_xla._XLAC

    class Plugin(plugins.DevicePlugin):
        def physical_chip_count(self) -> int:
            return host.machine.processes

        def host_index(self) -> int:
            return tpu.worker_id()

        def configure_single_process(self) -> None:
            os.environ["CPU_NUM_DEVICES"] = "1"

        def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
            os.environ["CPU_NUM_DEVICES"] = str(host.machine.threads)
            # A TPU's worker sets this too, and from then on torch-xla takes it for the index of the host.
            os.environ.setdefault("CLOUD_TPU_TASK_ID", str(tpu.worker_id() * local_world_size + local_rank))
            # After a fork, torch rebuilds its autograd engine on first use and without a lock. Do that in one thread.
            torch.autograd.Variable._execution_engine.is_checkpoint_valid()  # type: ignore[attr-defined]
            host.become_worker(local_rank, local_world_size)

    # torch-xla has a plugin interface for topologies, but turns it off for the CPU.
    plugins._plugin_registry["CPU"] = Plugin()
    plugins.using_dynamic_plugins = lambda: True
    # These look at the PCI bus, or at the name of the accelerator, which a layout such as 2x1 does not have.
    tpu.num_available_chips = lambda: host.machine.processes
    tpu.num_logical_cores_per_chip = lambda: host.machine.threads
    # This one refuses the CPU.
    runtime.get_master_ip = lambda: "localhost"

    def renumber(owner: Any, name: str, in_worker: Callable[[int], Any], alone: Callable[[int], int] = int) -> None:
        """Correct a count or an index, since each process's CPU client believes that there is no other."""

        def answer(original: Any, *args: Any) -> int:
            own = original(*args)  # It starts the runtime, as on a TPU.
            return alone(own) if host.process is None else in_worker(own)

        replace(owner, name, answer)

    for name in ("_xla_get_default_device_ordinal", "_xla_get_device_ordinal"):
        renumber(native, name, lambda device: host.machine.ordinal(host.process, device))
    for name in ("global_device_count", "global_runtime_device_count"):
        renumber(runtime, name, lambda _: host.machine.world)
    renumber(native, "_xla_get_process_index", lambda _: host.process, lambda _: host.machine.host)
    renumber(
        native,
        "_xla_get_num_processes",
        lambda _: host.machine.hosts * host.machine.processes,
        lambda _: host.machine.hosts,
    )

    def memory_info(original: Any, device: str) -> dict[str, int]:
        """The CPU client keeps no figures. Under SPMD the original refuses, on a TPU too."""
        return original(device) if runtime.is_spmd() else host.memory_info()

    def use_spmd(original: Any, *args: Any, **kwargs: Any) -> None:
        host.on_spmd()
        original(*args, **kwargs)

    def launch(original: Any, spawned: Any, function: Any, *args: Any, **kwargs: Any) -> None:
        """Every launcher ends here, even one that imported ``spawn`` before we came."""
        original(spawned, host.launch(function), *args, **kwargs)

    replace(native, "_xla_memory_info", memory_info)
    replace(runtime, "use_spmd", use_spmd)
    replace(pjrt._SpawnFn, "__init__", launch)
