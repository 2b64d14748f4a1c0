"""Tells which optimizers train a watched model, and which of its parameters none of them holds."""

import threading
import weakref

from torch import nn
from torch.optim import Optimizer

from lightning_wandb_xla.metrics.steps import parameters_of
from lightning_wandb_xla.upstream import torch


class Optimizers:
    """What one watch knows of the optimizers that have begun a step. Make it in the thread that calls ``watch``."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._holds: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._copier: weakref.ref[Optimizer] | None = None
        self._coverage: dict[str, bool] = {}  # by name, since a move to another device may replace a parameter
        #: The ids of those that train the model, and of those that may do so in some way that we cannot follow.
        self.own: set[int] = set()
        self.suspects: set[int] = set()

    def trains(self, optimizer: Optimizer, model: nn.Module, has_stepped: bool) -> bool:
        if optimizer not in self._holds:
            given = parameters_of(optimizer)
            holds = not set(map(id, given)).isdisjoint(map(id, model.parameters()))
            # After a forward pass, FSDP2 may leave gathered parameters in the model until the next backward pass.
            if holds or not any(map(torch.is_dtensor, given)):
                self._holds[optimizer] = holds
        if trains := self.holds(optimizer) or self._holds_copies(optimizer, model, has_stepped):
            self.own.add(id(optimizer))
        return trains

    def holds(self, optimizer: Optimizer) -> bool:
        return self._holds.get(optimizer, False)

    def _holds_copies(self, optimizer: Optimizer, model: nn.Module, has_stepped: bool) -> bool:
        """Whether the optimizer trains copies of the model's weights.

        As with master weights in float32: it has as many values as the model, whose gradients no other has used. So has
        the optimizer of any model of the same size, such as a sibling thread's copy.
        """
        if any(self._holds.values()) or self._coverage:
            return False
        if has_stepped:
            return self._copier is not None and self._copier() is optimizer
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        matches = sum(one.numel() for one in parameters_of(optimizer)) == sum(one.numel() for one in trained)
        may_train_here = self._thread in (threading.main_thread(), threading.current_thread())
        has_gradients = any(parameter.grad is not None for parameter in trained)
        if trained and (may_train_here or (matches and has_gradients)):
            self.suspects.add(id(optimizer))
        if is_copier := matches and may_train_here and has_gradients:
            self._copier = weakref.ref(optimizer)
        return is_copier

    def note_parameters(self, optimizer: Optimizer, model: nn.Module) -> None:
        if self.holds(optimizer):
            ids = set(map(id, parameters_of(optimizer)))
            trained = {
                name: id(one) in ids for name, one in model.named_parameters() if one.requires_grad and one.numel()
            }
            self._coverage = {name: is_held or self._coverage.get(name, False) for name, is_held in trained.items()}

    def unheld(self) -> list[str]:
        """Return the names of the trainable parameters that the model's optimizers leave out, as ZeRO's may."""
        return [name for name, is_held in self._coverage.items() if not is_held]
