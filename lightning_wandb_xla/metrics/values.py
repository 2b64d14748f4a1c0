"""Turns what the user logged into something that is safe to send later."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from lightning_wandb_xla import nested
from lightning_wandb_xla.run.buffer import by_value
from lightning_wandb_xla.run.rows import PLAIN, Row
from lightning_wandb_xla.upstream import xla, xla_tensors
from lightning_wandb_xla.upstream.lightning_metrics import step_key


class Sink(Protocol):
    """Where the writer's rows go."""

    def freeze(self, key: str, value: Any) -> dict[str, Any]:
        """The value as plain data, under one key or several. Empty if it cannot be logged."""

    def refuse(self, key: object, error: object) -> None:
        """Tell the user why a key is left out."""

    def add(self, row: Row) -> None:
        """Write the row. It is called on the sender's thread."""


class Slot:
    """Stands for an XLA tensor until that is read."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Values(NamedTuple):
    data: dict[str, Any]
    #: The keys whose values are, or contain, a ``Slot``, each with the indices of its slots.
    late: dict[str, range]

    def missing(self, tensors: list[Tensor | None]) -> list[str]:
        """The keys that have a slot with no tensor. ``filled`` leaves them out."""
        return [key for key, slots in self.late.items() if any(tensors[index] is None for index in slots)]

    def filled(self, tensors: list[Tensor | None], sink: Sink | None) -> dict[str, Any]:
        def fill(leaf: Any) -> Any:
            return _number(tensors[leaf.index]) if isinstance(leaf, Slot) else leaf

        missing = self.missing(tensors)
        for key in self.late:
            if key in missing:
                del self.data[key]
            else:
                _put(self.data, key, _map(self.data[key], fill), sink)
        if type(self.data.get(step_key())) is float and step_key() in self.late:  # `step` was logged as a metric
            self.data[step_key()] = int(self.data[step_key()])
        return self.data


def on_xla(value: Any) -> list[Tensor]:
    return [leaf for leaf in nested.leaves(value) if isinstance(leaf, Tensor) and xla.holds(leaf)]


def split(data: dict[str, Any], tensors: list[Tensor], defer: bool, sink: Sink | None) -> Values:
    """Freeze ``data`` in place, and move its XLA tensors to ``tensors``. Without ``sink``, keep only numbers.

    Whatever is done to an XLA tensor here is done on every core.
    """

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.is_meta:
            raise ValueError("it is a tensor on the meta device, which has a shape but no values")
        if not xla.holds(leaf):
            return _number(leaf) if sink is not None or leaf.numel() == 1 else None
        if not defer or (leaf.numel() != 1 and xla.is_spmd()):  # it may be sharded, and then every host must read it
            return _number(leaf)
        tensors.append(leaf)
        return Slot(len(tensors) - 1)

    late = {}
    for key in [key for key, value in data.items() if type(value) not in PLAIN]:
        before = len(tensors)
        try:
            value = _map(data[key], take)
        except (ValueError, RecursionError) as error:
            del data[key], tensors[before:]
            if sink is not None:
                sink.refuse(key, error)
            continue
        if len(tensors) > before:
            data[key], late[key] = value if isinstance(value, Slot) else by_value(value), range(before, len(tensors))
        else:
            _put(data, key, value, sink)
    return Values(data, late)


def read_now(value: Any) -> Any:
    """The value with its XLA tensors on the host, in one transfer."""
    tensors = on_xla(value)
    read = dict(zip(map(id, tensors), xla_tensors.read([tensor.detach() for tensor in tensors]), strict=True))
    return nested.map_leaves(value, lambda leaf: read.get(id(leaf), leaf)) if read else value


def _map(value: Any, function: Callable[[Any], Any]) -> Any:
    return function(value) if isinstance(value, Tensor | Slot) else nested.map_leaves(value, function)


def _number(tensor: Any) -> Any:
    return tensor.item() if tensor.numel() == 1 else tensor.detach().cpu()


def _put(data: dict[str, Any], key: str, value: Any, sink: Sink | None) -> None:
    if type(value) in PLAIN:
        data[key] = value
        return
    if getattr(value, "shape", None) == () and hasattr(value, "item") and type(number := value.item()) in PLAIN:
        data[key] = number  # a numpy scalar
        return
    frozen = {} if sink is None else sink.freeze(key, value)
    if key not in frozen:
        del data[key]
    data.update(frozen)
