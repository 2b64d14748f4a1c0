"""Private names of torch-xla that look into a lazy tensor, compute it or read it. None of them donates a buffer."""

import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from lightning_wandb_xla.util import nested, xla
from lightning_wandb_xla.util.log import process_warnings
from lightning_wandb_xla.util.torch import replace_kernels
from lightning_wandb_xla.util.xla import device_waits, native

_NEEDED_TO_DEFER = (
    "_clear_pending_irs",
    "_get_tensors_xla_device_data_node",
    "_get_use_eager_mode",
    "_get_xla_tensor_debug_info",
    "_get_xla_tensors_text",
    "_unique_id_for_ir_and_data",
    "_xla_get_cpu_tensors",
    "_xla_step_marker",
    "_xla_sync_multi",
)
#: In the text of a graph. The emulator's collectives are custom calls.
_COLLECTIVE = re.compile(r"xla::(cross_replica_sum|all_|reduce_scatter|collective_permute|send|recv|custom_call)")
#: How many transfers this process has made with ``is_deferred``.
deferred_reads = 0


@functools.cache
def can_defer() -> bool:
    """Whether this torch-xla has the names with which a tensor is read later. If not, it warns."""
    if all(hasattr(native(), name) for name in _NEEDED_TO_DEFER):
        return True
    process_warnings.warn_once(
        "defer", "This torch-xla lacks what defer_metrics needs, so each metric is read on its own."
    )
    return False


def is_eager() -> bool:
    """Whether each operation runs at once, so that a loop needs no sync."""
    return native()._get_use_eager_mode()


def is_spmd_on_several_hosts() -> bool:
    return xla.is_spmd() and xla.runtime().process_count() > 1


# Looking into a tensor


def is_on_xla(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_xla  # type: ignore[attr-defined]


def unwrapped(tensor: Tensor) -> Tensor:
    """Return the lazy tensor inside torch's functional wrapper. It keeps neither a view's base nor autograd alive."""
    if not torch._is_functional_tensor(tensor):
        return tensor.detach()
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def _describe(tensor: Tensor) -> str:
    return native()._get_xla_tensor_debug_info(tensor)


def is_computed(tensor: Tensor) -> bool:
    """Whether reading it runs no graph. ``_check_tensor_need_materialization`` says so of a clone too, wrongly."""
    return "XLAData: None" not in _describe(tensor)


def is_pending(value: object) -> bool:
    """Whether it is an XLA tensor that cannot be read without running a graph."""
    return is_on_xla(value) and not is_computed(value)


def borrows_a_buffer(tensor: Tensor) -> bool:
    """Whether it is pending in name only, as a clone or a copy of a computed tensor is. No sync gives it its own."""
    return "] xla::device_data," in _describe(tensor)


def inputs(tensors: list[Tensor]) -> list[Tensor]:
    """Return the buffers that these tensors are computed from. For the clone of a computed tensor, that is its buffer.

    Call ``wait_for_dispatch`` first, or it may segfault. Only read them: an operation on one would keep XLA from
    reusing it for the tensor that owns it.
    """
    return native()._get_tensors_xla_device_data_node(tensors)[1]


def are_filled(buffers: list[Tensor]) -> bool:
    """False until the device has accepted the graphs that compute them. If one failed, a read aborts the process."""
    descriptions = "".join(map(_describe, buffers))
    return "Data Handle: None" not in descriptions and "NumShards: 0" not in descriptions


def needs_other_ranks(tensors: list[Tensor]) -> bool:
    """Whether the graph that computes them has a collective."""
    return bool(_COLLECTIVE.search(native()._get_xla_tensors_text(tensors)))


def has_all_inputs(tensors: list[Tensor]) -> bool:
    try:
        return not tensors or are_filled(inputs(tensors))
    except RuntimeError:  # one has been reused
        return False


def node_of(tensor: Tensor) -> str:
    """Equal for tensors that are the very same node of the pending graph, as a tensor and its clone are."""
    return native()._unique_id_for_ir_and_data(tensor)


def kind(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that XLA can stack. With ``XLA_USE_BF16`` or autocast, a buffer's type is not the tensor's."""
    return tensor.dtype, *_describe(tensor).splitlines()[3:5]


# Computing and reading


def compute(tensors: Iterable[Tensor]) -> None:
    """Start these tensors' own graph. Unlike a sync, it leaves all else pending, and the random seed as it is."""
    for _, on_one_device in itertools.groupby(tensors, Tensor.get_device):
        group = list(on_one_device)
        with device_waits.timed():
            native()._xla_sync_multi(group + mark_repeats(group), devices=[], wait=False, sync_xla_data=False)


def mark_repeats(tensors: list[Tensor]) -> list[Tensor]:
    """Return what a graph over these tensors must also compute, so that its hash shows which of them are the same.

    torch-xla gives ``(a, a, b)`` and ``(a, b, b)`` one hash, and would run the first one's graph for the second.
    """
    numbers: dict[str, int] = {}
    pattern = [numbers.setdefault(node_of(tensor), len(numbers)) for tensor in tensors]
    if len(numbers) == len(tensors):
        return []
    return [torch.zeros(2, device=tensors[0].device).roll(nested.checksum(pattern))]  # the shift is a part of the hash


def wait_for_dispatch(device: torch.device) -> None:
    """Wait until the device has accepted every graph so far, as each sync and read does first. Raises if one failed."""
    compute([_computed_tensor(device)])


@functools.cache
def _computed_tensor(device: torch.device) -> Tensor:
    return torch.zeros(2, device="cpu").to(device)


def discard_pending() -> None:
    """Do what a sync does that meets the last graph's error: leave each pending tensor without a value.

    They may be computed from buffers that were never filled, so to read one would segfault.
    """
    inspect.unwrap(native()._clear_pending_irs)(native()._xla_get_default_device())


def wait_for_device() -> None:
    """Wait for the calling thread's device alone: a sibling's may be in a collective that is waiting for us."""
    with device_waits.timed():
        native()._xla_wait_device_ops(native()._xla_real_devices([native()._xla_get_default_device()]))


def read(tensors: Sequence[Tensor], is_deferred: bool = False) -> list[Tensor]:
    """Copy to the host in one transfer, without the GIL. ``health`` does not count a deferred read as blocking."""
    global deferred_reads
    if len({tensor.device for tensor in tensors}) != 1:
        return [read([tensor], is_deferred)[0] for tensor in tensors]
    deferred_reads += is_deferred  # Python changes threads only at a call or a loop
    with device_waits.timed():
        return native()._xla_get_cpu_tensors(tensors)


# Hooks


def after_next_sync(hook: Callable[[], None]) -> None:
    sys.modules["torch_xla.core.xla_model"].add_step_closure(hook)


@functools.cache
def before_each_read(hook: Callable[[], None]) -> None:
    """Call ``hook`` before each transfer from XLA, from now on."""

    def kernel(original: Any, *args: object, **kwargs: object) -> object:
        hook()
        return original.call_boxed(*args, **kwargs)

    names = ("_to_copy", "_to_cpu", "_copy_from")
    kernels = {name: functools.partial(kernel, torch.library.get_kernel(f"aten::{name}", "XLA")) for name in names}
    replace_kernels("aten", "XLA", with_keyset=True, **kernels)
