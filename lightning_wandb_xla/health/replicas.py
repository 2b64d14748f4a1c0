"""Finds replicas whose weights differ. Each core posts sums of a few of its parameters, so no collective is added.

On XLA the values are read as logged ones are, and no graph is run for them.
"""

import collections
import functools
import math
import sys
import weakref
import zlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_wandb_xla.diagnosis import trace
from lightning_wandb_xla.diagnosis.evidence import Evidence
from lightning_wandb_xla.metrics import backlog
from lightning_wandb_xla.metrics.snapshot import Snapshot
from lightning_wandb_xla.metrics.steps import parameters_of
from lightning_wandb_xla.upstream import places, xla
from lightning_wandb_xla.upstream import torch as upstream_torch

#: The weights are summed after these optimizer steps, and then after every so many.
EARLY, PERIOD = (0, 3, 100), 1000
#: A sample has up to so many tensors and values, beside the smallest matrix.
_MOST_TENSORS, _MOST_VALUES = 16, 1 << 22
#: Of the sum of the absolute values. An all-reduce gives all cores the same bits, so this leaves room to spare.
_TOLERANCE = 1e-7
_SEEDS = "They did so from the start. Set the same seed on every core, or broadcast the first weights."
_REDUCE = (
    "The gradients are not reduced. On XLA, call xm.optimizer_step(optimizer) in place of optimizer.step(); under DDP,"
    " call the wrapped model."
)
_EITHER = "Check that every core starts from the same weights, and that the gradients are reduced."


class Weights:
    """Samples the weights of one core's optimizers."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._names: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()

    def before_step(self, optimizer: Optimizer) -> None:
        steps = self._steps.get(optimizer, 0)
        self._steps[optimizer] = steps + 1
        if (steps in EARLY or steps % PERIOD == 0) and not xla.is_spmd() and (sample := _sample(optimizer)):
            place = places.place(places.stack_of(sys._getframe()))
            post = functools.partial(self._post, self._name(optimizer, sample), steps, place)
            if not any(map(xla.holds, sample)):
                return post(sample)
            snapshot = Snapshot(sample, on_every_core=False)
            if not snapshot.pending:  # or the step would have changed them before they could be read
                entry = backlog.Entry(lambda: post(snapshot.values or []), snapshot)
                backlog.of_this_core().hold(snapshot, frozenset(), entry)

    def _name(self, optimizer: Optimizer, sample: list[Tensor]) -> str:
        """Return what tells the same optimizer on each core: its shapes, and how many such came before it."""
        if optimizer not in self._names:
            shapes = zlib.crc32(repr(list(map(trace.describe, sample))).encode())
            earlier = [name for name in self._evidence.get("weights") if name.startswith(f"{shapes}-")]
            earlier += [name for name in self._names.values() if name.startswith(f"{shapes}-")]
            self._names[optimizer] = f"{shapes}-{len(set(earlier))}"
        return self._names[optimizer]

    def _post(self, name: str, steps: int, place: str, sample: list[Tensor]) -> None:
        sums = [[trace.describe(one), *_sums(one)] for one in sample]
        checks = list(self._evidence.get("weights").get(name, {}).get("checks", {}).items())
        kept = dict(checks[:1] + checks[1:][-1:])  # the first tells the cause, and another core may be a check behind
        self._evidence.put("weights", name, {"place": place, "checks": {**kept, str(steps): sums}})


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """Return the smallest parameters, half of them matrices: biases often start at zero, whatever the seed."""
    whole = [one for one in parameters_of(optimizer) if _is_replicated(one)]
    whole.sort(key=lambda one: one.numel())
    matrices, others = ([one for one in whole if (one.dim() > 1) is wanted] for wanted in (True, False))
    half = _MOST_TENSORS // 2
    rest = [one for one in matrices[1:half] + others[:half] if one.numel() <= _MOST_VALUES // _MOST_TENSORS]
    return matrices[:1] + rest


def _is_replicated(tensor: Tensor) -> bool:
    """An optimizer's partition of the weights is a plain tensor, and a lazy module's parameter a subclass."""
    return type(tensor) is nn.Parameter and tensor.is_floating_point() and not upstream_torch.is_sharded(tensor)


def _sums(tensor: Tensor) -> list[float]:
    """Sum a bounded number of values, on the host, where the order of the additions is the same for each core."""
    flat = tensor.detach().reshape(-1)
    values = flat[:: 1 + flat.numel() // _MOST_VALUES].to("cpu").to(torch.float64).numpy()
    return [float(values.sum()), float(abs(values).sum())]


def finding(by_core: dict[int, dict[str, Any]]) -> str | None:
    """Compare the cores' ``weights`` evidence, and say so if two differ."""
    by_optimizer: dict[str, dict[int, Any]] = collections.defaultdict(dict)
    for ordinal, weights in sorted(by_core.items()):
        for name, found in weights.items():
            by_optimizer[name][ordinal] = found
    for (first, ours), *others in map(dict.items, by_optimizer.values()):
        for other, theirs in others:
            shared = [steps for steps in ours["checks"] if steps in theirs["checks"]]
            differing = {steps: _differing(ours["checks"][steps], theirs["checks"][steps]) for steps in shared}
            if steps := next((steps for steps in shared if steps != "0" and differing[steps]), None):
                cause = _EITHER if "0" not in differing else _SEEDS if differing["0"] else _REDUCE
                return (
                    f"The replicas' weights differ: after {steps} steps of the optimizer at {ours['place']}, cores"
                    f" {first} and {other} have different values in a {differing[steps]} parameter. {cause}"
                )
    return None


def _differing(ours: list[Any], theirs: list[Any]) -> str | None:
    """Return the shape of the first tensor that differs."""
    for (shape, total, size), (other_shape, other_total, other_size) in zip(ours, theirs, strict=False):
        gap = max(abs(total - other_total), abs(size - other_size))
        if shape == other_shape and math.isfinite(size + other_size) and gap > _TOLERANCE * size:
            return shape
    return None
