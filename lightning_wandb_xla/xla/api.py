"""Private names of torch-xla that look into a lazy tensor, compute it or read it. None of them donates a buffer."""

import collections
import functools
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_wandb_xla.upstream import xla_waits
from lightning_wandb_xla.upstream.xla import native

_NEEDED = (
    *("_get_xla_tensor_debug_info", "_get_tensors_xla_device_data_node", "_unique_id_for_ir_and_data"),
    *("_xla_get_tensor_id", "_xla_get_cpu_tensors", "_xla_sync_multi", "_xla_step_marker", "_get_use_eager_mode"),
)
#: By thread, so that counting needs no lock.
_deferred_reads: collections.Counter[int] = collections.Counter()


@functools.cache
def is_supported() -> bool:
    return all(hasattr(native(), name) for name in _NEEDED)


def is_eager() -> bool:
    """Whether each operation runs at once, so that a loop needs no sync."""
    return native()._get_use_eager_mode()


def unwrapped(tensor: Tensor) -> Tensor:
    """The lazy tensor inside torch's functional wrapper. Holding it keeps neither a view's base nor autograd alive."""
    if not torch._is_functional_tensor(tensor):
        return tensor.detach()
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def tensor_id(tensor: Tensor) -> int:
    return native()._xla_get_tensor_id(tensor)


def is_computed(tensor: Tensor) -> bool:
    """Whether reading it runs no graph. ``_check_tensor_need_materialization`` says so of a clone too, wrongly."""
    return "XLAData: None" not in native()._get_xla_tensor_debug_info(tensor)


def borrows_a_buffer(tensor: Tensor) -> bool:
    """Whether it is pending in name only, as a clone or a copy of a computed tensor is. No sync gives it its own."""
    return "] xla::device_data," in native()._get_xla_tensor_debug_info(tensor)


def inputs(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The buffers that these tensors are computed from. For the clone of a computed tensor, that is its buffer.

    Call ``wait_for_dispatch`` first, or it may segfault. Only read them: an operation on one would keep XLA from
    reusing it for the tensor that owns it.
    """
    return native()._get_tensors_xla_device_data_node(list(tensors))[1]


def is_filled(buffer: Tensor) -> bool:
    """False until the device has accepted the graph that computes it. If that failed, a read aborts the process."""
    info = native()._get_xla_tensor_debug_info(buffer)
    return "Data Handle: None" not in info and "NumShards: 0" not in info


def has_all_inputs(tensors: Sequence[Tensor]) -> bool:
    try:
        return not tensors or all(map(is_filled, inputs(tensors)))
    except RuntimeError:  # one has been reused
        return False


def are_same(first: Tensor, second: Tensor) -> bool:
    """Whether both are the very same node of the pending graph."""
    return native()._unique_id_for_ir_and_data(first) == native()._unique_id_for_ir_and_data(second)


def kind(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that XLA can stack. With ``XLA_USE_BF16`` or autocast, a buffer's type is not the tensor's."""
    return tensor.dtype, *native()._get_xla_tensor_debug_info(tensor).splitlines()[3:5]


def compute(tensors: Sequence[Tensor]) -> None:
    """Start these tensors' own graph. Unlike a sync, it leaves all else pending, and the random seed as it is."""
    by_device = collections.defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor)
    for group in by_device.values():
        with xla_waits.timed():
            native()._xla_sync_multi(group, devices=[], wait=False, sync_xla_data=False)


def wait_for_dispatch(device: torch.device) -> None:
    """Wait until the device has accepted every graph so far, as each sync and read does first. Raises if one failed."""
    compute([_computed_tensor(device)])


@functools.cache
def _computed_tensor(device: torch.device) -> Tensor:
    return torch.zeros(2, device="cpu").to(device)


def read(tensors: Sequence[Tensor], is_deferred: bool = False) -> list[Tensor]:
    """Copy to the host in one transfer, without the GIL. ``health`` does not count a deferred read as blocking."""
    if len({tensor.device for tensor in tensors}) != 1:
        return [read([tensor], is_deferred)[0] for tensor in tensors]
    _deferred_reads[threading.get_ident()] += is_deferred
    with xla_waits.timed():
        return native()._xla_get_cpu_tensors(list(tensors))


def deferred_reads() -> int:
    return sum(list(_deferred_reads.values()))
