"""Everything that the emulator substitutes in torch-xla. Only ``testing`` calls it."""

import os
from typing import Any

import torch

from lightning_wandb_xla.upstream.patching import wrapped


def substitute(tpu: Any) -> None:
    """``tpu`` is a ``testing.emulator.Emulator``."""
    import torch_xla
    from torch_xla import runtime
    from torch_xla._internal import pjrt
    from torch_xla._internal import tpu as chips
    from torch_xla.core import xla_model
    from torch_xla.experimental import plugins

    def replace(owner: Any, name: str, replacement: Any) -> None:
        setattr(owner, name, wrapped(getattr(owner, name), replacement))

    class Plugin(plugins.DevicePlugin):
        def physical_chip_count(self) -> int:
            return tpu.processes

        def host_index(self) -> int:
            return tpu.host

        def configure_single_process(self) -> None:
            os.environ["CPU_NUM_DEVICES"] = "1"

        def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
            tpu.process = tpu.host * tpu.processes + local_rank
            # After a fork, torch rebuilds its autograd engine on first use and without a lock. Do that in one thread.
            torch.autograd.Variable._execution_engine.is_checkpoint_valid()  # type: ignore[attr-defined]

    # torch-xla has a plugin interface for topologies, but turns it off for the CPU.
    plugins._plugin_registry["CPU"] = Plugin()
    plugins.using_dynamic_plugins = lambda: True
    chips.num_available_chips = lambda: tpu.processes
    chips.num_available_devices = lambda: tpu.processes * tpu.threads

    def renumber(owner: Any, name: str, translate: Any) -> None:
        """Each process's CPU client believes that it is alone."""

        def answer(original: Any, *args: Any) -> int:
            own = original(*args)  # it starts the runtime, as on a TPU
            return own if tpu.process is None else translate(own)

        replace(owner, name, answer)

    renumber(torch_xla._XLAC, "_xla_get_default_device_ordinal", tpu.ordinal)
    renumber(torch_xla._XLAC, "_xla_get_device_ordinal", tpu.ordinal)
    renumber(torch_xla._XLAC, "_xla_get_process_index", lambda _: tpu.process)
    renumber(torch_xla._XLAC, "_xla_get_num_processes", lambda _: tpu.hosts * tpu.processes)
    renumber(runtime, "global_device_count", lambda _: tpu.world)

    def all_reduce(
        original: Any, reduce_type: str, inputs: Any, scale: float = 1.0, groups: Any = None, *a: Any, **k: Any
    ) -> Any:
        if tpu.process is None:
            return original(reduce_type, inputs, scale, groups, *a, **k)
        return tpu.all_reduce(reduce_type, inputs, scale, groups)

    def launch(original: Any, spawned: Any, *args: Any, **kwargs: Any) -> None:
        tpu.launches += 1
        spawned.emulator = tpu
        original(spawned, *args, **kwargs)

    def run_core(original: Any, spawned: Any) -> Any:
        if tpu.process is None:  # nprocs=1
            return original(spawned)
        return tpu.run_core(runtime.global_ordinal(), lambda: original(spawned))

    replace(xla_model, "all_reduce", all_reduce)
    replace(pjrt._SpawnFn, "__init__", launch)
    replace(pjrt._SpawnFn, "__call__", run_core)
