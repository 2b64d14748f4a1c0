"""Keeps an epoch's means and sums exact: with uneven shards under DDP, and with ``bf16-true`` on XLA."""

import functools
import threading
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.stage import this_thread
from lightning_wandb_xla.util.patch import TRAINERS, Patches

if TYPE_CHECKING:
    from torch_xla.core.xla_builder import Op

_RESULT = "trainer.connectors.logger_connector.result"

# Uneven shards

ddp_patches = Patches()


class _Thread(threading.local):
    do_all_ranks_correct: Callable[[], bool] = bool


_thread = _Thread()


def correct_counts(session: Session) -> None:
    """Begin a stage under DDP. The collective changes its type, so every rank has to agree, and so to have a logger."""
    name = "sync_dist", session.job.mirror.stage
    session.job.note_did(name)
    _thread.do_all_ranks_correct = functools.cache(lambda: session.job.all_ranks_did(name))
    ddp_patches.apply_while_alive(session)


@ddp_patches.wrap(TRAINERS, f"{_RESULT}:_Sync.__call__", why="The ranks' counts of samples are averaged as integers.")
def _sync(original: Callable[..., Callable[[Tensor], Tensor]], sync: Any) -> Callable[[Tensor], Tensor]:
    reduce = original(sync)

    def reduce_exactly(value: Tensor) -> Tensor:
        if value.is_floating_point() or not _thread.do_all_ranks_correct():
            return reduce(value)
        return reduce(value.double()).to(torch.promote_types(torch.get_default_dtype(), torch.float32))

    return reduce_exactly if sync.should and this_thread.trainer else reduce


# bf16-true, under which XLA keeps every float32 tensor in bfloat16

xla_patches = Patches()
_ROUNDED = "Under bf16-true on XLA, an epoch's running sum is bfloat16, and so stops growing."


def is_rounded() -> bool:
    """Whether XLA would keep a float32 tensor in 16 bits. It decides that once for a process."""
    from lightning_wandb_xla.xla import api

    return "f16[" in str(api.kind(torch.zeros((), dtype=torch.float32, device="cpu").to("xla")))


@xla_patches.wrap(
    TRAINERS,
    "core.module:LightningModule._LightningModule__to_tensor",
    why="Under bf16-true on XLA, self.log rounds a Python number to three digits.",
)
def _to_tensor(original: Callable[..., Tensor], module: object, value: object, name: str) -> Tensor:
    if this_thread.trainer and isinstance(value, Real):
        value = torch.tensor(value, dtype=torch.float32, device="cpu")
    return original(module, value, name)


@xla_patches.wrap(TRAINERS, f"{_RESULT}:_ResultMetric.update", why=_ROUNDED)
def _update(original: Callable[..., None], metric: Any, value: Any, batch_size: int) -> None:
    """Add the value to a sum of our own. That is an integer, which holds the bits of a float32."""
    before, meta = getattr(metric, "value", None), metric.meta
    original(metric, value, batch_size)
    is_summed = metric.is_tensor and meta.on_epoch and (meta.is_mean_reduction or meta.is_sum_reduction)
    if this_thread.trainer and is_summed and value.is_xla and not meta.enable_graph:
        if not hasattr(metric, "exact_sum"):
            metric.add_state("exact_sum", torch.zeros((), dtype=torch.int32, device="cpu"))
        # A number in arithmetic is data to XLA, so a new batch size is no new graph.
        total = metric.exact_sum.to(value.device)
        weight = torch.zeros_like(total) + (batch_size if meta.is_mean_reduction else 1)
        metric.value, metric.exact_sum = before, _add_in_float32()(total, value, weight)


@xla_patches.wrap(TRAINERS, f"{_RESULT}:_ResultMetric.compute", why=_ROUNDED)
def _compute(original: Callable[..., Tensor], metric: Any) -> Tensor:
    """Have Lightning go on with our sum, on the host."""
    if hasattr(metric, "exact_sum"):
        metric.to("cpu")
        metric.value = metric.value + metric.exact_sum.view(torch.float32)
        metric.exact_sum = metric.exact_sum * 0
    return original(metric)


@functools.cache
def _add_in_float32() -> Callable[..., Tensor]:
    from torch_xla.core import xla_op_registry

    def add(total: "Op", value: "Op", weight: "Op") -> "Op":
        return (total.bitcast("f32") + value.cast("f32") * weight.cast("f32")).bitcast("s32")

    return xla_op_registry.register("add_in_float32", add)
