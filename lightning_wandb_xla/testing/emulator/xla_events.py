"""Tells the emulator of syncs, reads and backward passes, for which there are no hooks."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from lightning_wandb_xla.testing.emulator.xla_topology import replace
from lightning_wandb_xla.util.xla import native

_libraries: list[torch.library.Library] = []  # A library's kernels go when it is collected.
_lock = threading.Lock()


def around_sync(before: Callable[[int], None], after: Callable[[int], None] = lambda device: None) -> None:
    """Call these before and after each sync, with the index of the device."""

    def sync(original: Any, device: str, *args: Any, **kwargs: Any) -> None:
        before(index := torch.device(device or native()._xla_get_default_device()).index)
        original(device, *args, **kwargs)
        after(index)

    replace(native(), "_xla_step_marker", sync)


def before_new_chain(hook: Callable[[int], None]) -> None:
    """Call the hook, with the index of the device, when the token that orders its collectives is dropped."""

    def set_token(original: Any, device: str, token: Any) -> None:
        if token is None:
            hook(torch.device(device).index)
        original(device, token)

    replace(native(), "_set_all_reduce_token", set_token)


@functools.cache
def wait_without_the_gil() -> None:
    """Have a compiled step wait for the device's lock without the GIL, which the graph that holds the lock needs."""

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        native()._xla_sync_multi([_computed(native()._xla_get_default_device())], [], wait=False, sync_xla_data=False)
        return original(*args, **kwargs)

    for name in ("_run_cached_graph", "_get_graph_hash"):
        replace(native(), name, call)


def before_backward(hook: Callable[[int], None]) -> None:
    """Call the hook before each backward pass on XLA, with the index of the calling thread's device."""

    def backward(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        for device in {output.device for output in outputs if getattr(output, "is_xla", False)}:
            hook(device.index)
        return original(outputs, *args, **kwargs)

    replace(torch.autograd, "_engine_run_backward", backward)


def after_read(hook: Callable[[int], None]) -> None:
    """Call the hook after each read.

    After ``item``, ``cpu``, ``tolist``, ``print`` and their like. The hook gets the index of the tensor's device. To
    replace the methods of ``Tensor`` would break code that compares them, as lazy modules do. The dispatcher's autograd
    key is the one place that XLA tensors alone pass, and from which we can go on without the GIL.
    """

    def kernel(op: Any, tensor: torch.Tensor, **kwargs: Any) -> Any:
        result = op._op_dk(torch._C.DispatchKey.Autograd, tensor, **kwargs)
        if not getattr(result, "is_xla", False):
            hook(tensor.device.index)
        return result

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name in ("_to_copy", "_local_scalar_dense"):
        library.impl(name, functools.partial(kernel, getattr(torch.ops.aten, name).default), "AutogradXLA")

    def read_many(original: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        results = original(tensors)
        for device in {tensor.device for tensor in tensors if tensor.device.type == "xla"}:
            hook(device.index)
        return results

    replace(native(), "_xla_get_cpu_tensors", read_many)


def read_in_turn() -> None:
    """Make the first ``item`` under a lock. torch-xla counts it in a table with none, and can segfault."""
    from torch_xla.debug import metrics

    with _lock:
        torch.tensor(2.0, device="cpu").to("xla").item()
        metrics.clear_all()  # The entry stays, and the script does not see our read in its counts.


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def current_device() -> int:
    return torch.device(native()._xla_get_default_device()).index


def has_pending(device: int) -> bool:
    """Whether a sync would run a graph."""
    return any(native()._check_device_tensor_need_materialization(f"xla:{device}"))


def wait_for(device: int | None = None) -> None:
    """Wait until the graphs that were started have ended, on one device or on all. It lets go of the GIL."""
    native()._xla_wait_device_ops([] if device is None else native()._xla_real_devices([f"xla:{device}"]))


@functools.cache
def _computed(device: str) -> torch.Tensor:
    return torch.zeros(2, device="cpu").to(device)
