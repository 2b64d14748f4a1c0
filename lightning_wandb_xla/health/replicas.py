"""Finds replicas whose weights differ. Each rank sums a few of its parameters, so no collective is added.

On XLA the values are read as logged ones are, and no graph is run for them.
"""

import math
import time
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.util import frames, nested, xla
from lightning_wandb_xla.util.timeouts import timeouts
from lightning_wandb_xla.util.torch import is_sharded, parameters_of

#: The fact in a rank's status: a ``Sums`` or None for each optimizer, by a name that is the same on each rank.
WEIGHTS = "weights"
#: The weights are summed after these optimizer steps, and then after every so many.
EARLY, PERIOD = (0, 3, 100), 1000
#: A sample has up to so many matrices, and as many other tensors.
_MOST_OF_EACH = 8
#: The most values that are summed of the smallest matrix, and the most that any other tensor may have.
_MOST_VALUES, _MOST_VALUES_OF_REST = 1 << 22, 1 << 18
#: Of a sum. An all-reduce gives all ranks the same bits, so this leaves room to spare.
_TOLERANCE = 1e-7
_SEEDS = "They did so from the start. Set the same seed on every core, or broadcast the first weights."
_REDUCE = (
    "The gradients are not reduced. On XLA, call xm.optimizer_step(optimizer) in place of optimizer.step(); under DDP,"
    " call the wrapped model."
)
_EITHER = "Check that every core starts from the same weights, and that the gradients are reduced."


#: The line of an optimizer's step, its tensors' shapes, and some checks: a count of steps, and a sum for each tensor.
Sums = tuple[str, list[str], list[tuple[int, list[float]]]]


class WeightSampler:
    """Samples the weights of one rank's optimizers."""

    def __init__(self, job: Job, rank: Rank) -> None:
        self._job, self._rank = job, rank
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._names: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        #: The names of this process's earlier stages are taken.
        self._sums: dict[str, Sums | None] = dict.fromkeys(job.own_status(rank).facts.get(WEIGHTS, ()))
        self._withdraw_at = math.inf

    def before_step(self, optimizer: Optimizer) -> None:
        if time.monotonic() > self._withdraw_at:
            self._withdraw_at = math.inf
            self._job.set_fact(self._rank, WEIGHTS, dict.fromkeys(self._sums))
        steps = self._steps[optimizer] = self._steps.get(optimizer, -1) + 1
        sample = (steps in EARLY or steps % PERIOD == 0) and not xla.is_spmd() and _sample(optimizer)
        if not sample:
            return
        shapes, place = list(map(describe, sample)), frames.place_here()
        # The shapes tell the same optimizer on each rank, and so does how many such came before it.
        kind = f"{nested.checksum(shapes)}-"
        name = self._names.setdefault(optimizer, kind + str(sum(one.startswith(kind) for one in self._sums)))
        self._sums.setdefault(name, None)

        def note(values: list[Tensor]) -> None:
            if not all(map(torch.is_tensor, values)):
                return
            _, _, earlier = self._sums[name] or (place, shapes, [])
            # The first check tells the cause, and another rank may be one check behind.
            checks = [*earlier[:1], *earlier[1:][-1:], (steps, list(map(_sum, values)))]
            self._sums[name] = (place, shapes, checks)
            self._job.set_fact(self._rank, WEIGHTS, self._sums.copy())
            if self._job.host_run.info():  # this is not rank 0's host, which would get them again with each step
                self._withdraw_at = time.monotonic() + timeouts.remote_status

        read_later(sample, note)


def read_later(tensors: list[Tensor], callback: Callable[[list[Tensor]], None], is_last: bool = False) -> None:
    """Give the tensors to ``callback``, or on XLA their copies on the host, with None where that would take a graph.

    With ``is_last`` no sync follows, so they are read now.
    """
    if not any(tensor.is_xla for tensor in tensors):  # type: ignore[attr-defined]
        return callback(tensors)
    from lightning_wandb_xla.xla.reads import of_this_rank
    from lightning_wandb_xla.xla.snapshot import Snapshot

    snapshot = Snapshot(tensors, on_every_rank=False)
    snapshot.drop_pending()
    if is_last:
        of_this_rank().read_within_deadline([snapshot])
        callback(snapshot.values or [])
    else:
        of_this_rank().hold(snapshot, None, (), lambda: callback(snapshot.values or []))


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}".removeprefix("torch.")


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """Return the smallest parameters, half of them matrices: biases often start at zero, whatever the seed."""
    whole = sorted(filter(_is_replicated, parameters_of(optimizer)), key=Tensor.numel)
    matrices = [one for one in whole if one.dim() > 1]
    others = [one for one in whole if one.dim() <= 1]
    rest = matrices[1:_MOST_OF_EACH] + others[:_MOST_OF_EACH]
    return matrices[:1] + [one for one in rest if one.numel() <= _MOST_VALUES_OF_REST]


def _is_replicated(tensor: Tensor) -> bool:
    """An optimizer's partition of the weights is a plain tensor, and a lazy module's parameter a subclass."""
    return type(tensor) is nn.Parameter and tensor.is_floating_point() and not is_sharded(tensor)


def _sum(tensor: Tensor) -> float:
    """Sum a bounded number of values, on the host, where the order of the additions is the same for each rank.

    No term is negative, so none cancel. Nine digits are enough, and keep the rank's status short.
    """
    values = tensor.detach().reshape(-1)[:: 1 + tensor.numel() // _MOST_VALUES].cpu().double().numpy()
    return float(f"{(values + 2 * abs(values)).sum():.9g}")


def finding(by_rank: dict[int, dict[str, Sums | None]]) -> str | None:
    """Compare the ranks' facts, which come in their order, and say so if two differ."""
    firsts: dict[str, tuple[int, Sums]] = {}
    for rank, fact in by_rank.items():
        for name, own in fact.items():
            if own is None:
                continue
            first, (place, shapes, ours) = firsts.setdefault(name, (rank, own))
            theirs = dict(own[2])
            differing = {steps: _differing(shapes, sums, theirs[steps]) for steps, sums in ours if steps in theirs}
            for steps, shape in differing.items():
                if steps and shape:
                    cause = _SEEDS if differing.get(0) else _REDUCE
                    if 0 not in differing:
                        cause = _EITHER
                    return (
                        f"The replicas' weights differ: after {steps} steps of the optimizer at {place}, cores"
                        f" {first} and {rank} have different values in a {shape} parameter. {cause}"
                    )
    return None


def _differing(shapes: list[str], ours: list[float], theirs: list[float]) -> str | None:
    """Return the shape of the first tensor that differs."""
    for shape, one, other in zip(shapes, ours, theirs, strict=False):
        if math.inf > abs(one - other) > _TOLERANCE * one:
            return shape
    return None
