"""Turns what the user logged into something that is safe to send later."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_wandb_xla.run.link import Link
from lightning_wandb_xla.run.rows import PLAIN, STEP
from lightning_wandb_xla.upstream import xla


class Slot:
    """Stands for an XLA tensor until that is read."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Values(NamedTuple):
    data: dict[str, Any]
    #: The keys whose values are, or contain, a ``Slot``.
    late: list[str]

    def filled(self, tensors: list[Tensor], link: Link | None) -> dict[str, Any]:
        def fill(slot: Slot) -> Any:
            return _number(tensors[slot.index])

        for key in self.late:
            _put(self.data, key, _map(self.data[key], Slot, fill), link)
        if type(self.data.get(STEP)) is float and STEP in self.late:  # `step` was logged as a metric
            self.data[STEP] = int(self.data[STEP])
        return self.data


def split(data: dict[str, Any], tensors: list[Tensor], defer: bool, link: Link | None) -> Values:
    """Freeze ``data`` in place, and move its XLA tensors to ``tensors``. Without ``link``, keep only numbers."""

    def take(tensor: Tensor) -> Any:
        if not xla.holds(tensor):
            return _number(tensor) if link is not None or tensor.numel() == 1 else None
        if not defer:
            return _number(tensor)
        tensors.append(tensor)
        return Slot(len(tensors) - 1)

    late = []
    for key in [key for key, value in data.items() if type(value) not in PLAIN]:
        before = len(tensors)
        value = _map(data[key], Tensor, take)
        if len(tensors) > before:
            data[key] = value
            late.append(key)
        else:
            _put(data, key, value, link)
    return Values(data, late)


def _map(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    return apply_to_collection(value, kind, function) if type(value) in (dict, list, tuple) else value


def _number(tensor: Tensor) -> Any:
    return tensor.item() if tensor.numel() == 1 else tensor.detach().cpu()


def _put(data: dict[str, Any], key: str, value: Any, link: Link | None) -> None:
    if type(value) in PLAIN:
        data[key] = value
        return
    if getattr(value, "shape", None) == () and hasattr(value, "item") and type(number := value.item()) in PLAIN:
        data[key] = number  # a numpy scalar
        return
    frozen = {} if link is None else link.freeze(key, value)
    if key not in frozen:
        del data[key]
    data.update(frozen)
