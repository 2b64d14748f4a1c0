"""The part of ``watch`` that measures a model's DTensors, which takes collectives and so every rank.

Guaranteed: no rank is left alone in a collective. Each enters itself in the process group's store when it begins to
watch, and the first to end a backward pass decides for all whether all have. One that stops watching later stays
for one more watched step, to tell the others.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_wandb_xla.metrics import histogram_dtensor, steps
from lightning_wandb_xla.metrics.histogram import Stats
from lightning_wandb_xla.upstream import torch as upstream_torch


class DTensorWatch:
    """Listens to the same steps as its ``Watcher``, and just before it, which then takes ``found``."""

    def __init__(self, model: nn.Module, kinds: tuple[str, ...], freq: int, name: str, is_muted: Callable[[], bool]):
        """``name`` is the same for this call of ``watch`` on every rank."""
        self._model, self._kinds, self._freq, self._is_muted = weakref.ref(model), kinds, freq, is_muted
        self._key = upstream_torch.store_key(f"{name}/{'-'.join(kinds)}/{freq}")
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._is_sharded: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        #: Whether every rank watches. None until that has been decided.
        self.is_agreed: bool | None = None
        self._is_leaving = False
        #: This step's statistics by kind and name, what went wrong, and the tensors that are too costly to measure.
        self.found: dict[tuple[str, str], Stats] = {}
        self.fault: Exception | None = None
        self.unreduced: list[str] = []
        with contextlib.suppress(RuntimeError):  # then not all have entered themselves
            upstream_torch.default_store().add(self._key, 1)

    def listen(self) -> None:
        self._is_leaving = False
        if self.is_agreed is not False:
            steps.listen(self)

    def leave(self, has_trained: bool) -> None:
        """If the model ``has_trained`` with no decision, it has no DTensor, and the store can be left alone."""
        self._is_leaving = True
        if self.is_agreed is None and not has_trained:
            self.is_agreed = self._decide(may_agree=False)
        if self.is_agreed and (model := self._model()) is not None:
            weakref.finalize(model, steps.forget, self)
        else:
            steps.forget(self)

    def _decide(self, may_agree: bool) -> bool:
        if (store := upstream_torch.default_store()) is None:
            return False
        try:
            is_complete = may_agree and store.add(self._key, 0) == dist.get_world_size()
            return store.compare_set(f"{self._key}/decided", "", str(is_complete)) == b"True"
        except RuntimeError:
            return False

    def _named(self) -> list[tuple[str, Any]]:
        named = [] if (model := self._model()) is None else model.named_parameters()
        return [(name, one) for name, one in named if upstream_torch.is_dtensor(one) and not one.is_complex()]

    # The optimizer's steps

    def wants(self, optimizer: Optimizer) -> bool:
        if optimizer not in self._is_sharded:
            self._is_sharded[optimizer] = any(map(upstream_torch.is_dtensor, steps.parameters_of(optimizer)))
        return self._is_sharded[optimizer] and not self._is_muted()

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        self.found, self.fault = {}, None
        if (self._steps.get(optimizer, 0) + 1) % self._freq or "gradients" not in self._kinds:
            return None
        return functools.partial(self._measure, "gradients", optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._steps[optimizer] = count = self._steps.get(optimizer, 0) + 1
        if count % self._freq == 0 and "parameters" in self._kinds:
            self._measure("parameters", optimizer)
        elif count == 1:  # to decide now, before a rank that begins to watch later could seem to be in step
            self._measure(None, optimizer)

    def _measure(self, kind: str | None, optimizer: Optimizer) -> None:
        """Only after a backward pass has FSDP2 put the sharded parameters back into the model."""
        try:
            named, held = self._named(), set(map(id, steps.parameters_of(optimizer)))
            if any(id(parameter) in held for _, parameter in named) and self._may_measure(named) and kind is not None:
                self._measure_together(kind, named, held)
        except Exception as error:
            self.fault = error

    def _may_measure(self, named: list[tuple[str, Any]]) -> bool:
        if self.is_agreed is None:
            # On a GPU the host runs ahead. Once the device is through, every rank has begun this step.
            getattr(torch, named[0][1].device_mesh.device_type).synchronize()
            self.is_agreed = self._decide(may_agree=True)
        if not self.is_agreed:
            steps.forget(self)
        return self.is_agreed

    def _measure_together(self, kind: str, named: list[tuple[str, Any]], held: set[int]) -> None:
        parameters = [parameter for _, parameter in named]
        if histogram_dtensor.is_true_anywhere(self._is_leaving, parameters):
            self.is_agreed = False
            return steps.forget(self)
        gradients = [parameter.grad if id(parameter) in held else None for parameter in parameters]
        tensors = gradients if kind == "gradients" else list(parameters)
        for i in histogram_dtensor.too_costly(tensors):
            self.unreduced, tensors[i] = [named[i][0]], None
        for (name, _), stats in zip(named, histogram_dtensor.stats_of_all(parameters, tensors), strict=True):
            if stats is not None:
                self.found[kind, name] = stats
