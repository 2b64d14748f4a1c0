"""A copy of a dict, whose XLA tensors are read later and in one transfer."""

import functools
from typing import TypeGuard

from torch import Tensor

from lightning_wandb_xla.client.rows import Values
from lightning_wandb_xla.session.stand_in import by_value
from lightning_wandb_xla.util import nested, xla
from lightning_wandb_xla.xla import api
from lightning_wandb_xla.xla.snapshot import Snapshot


def can_wait(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor that can be read later. Under SPMD a large one may be sharded, and all hosts read that."""
    return api.is_on_xla(value) and (value.numel() == 1 or not xla.is_spmd())


class _Slot(int):
    """Stands for the tensor that has this index in the snapshot."""


class LazyRow(Snapshot):
    """A snapshot of the tensors in a dict, which remembers their places."""

    def __init__(self, data: Values, on_every_rank: bool = True) -> None:
        tensors: list[Tensor] = []
        self._keys: list[str] = []  # of each of those

        def take(key: str, leaf: object) -> object:
            if not can_wait(leaf):
                return by_value(leaf)
            tensors.append(leaf)
            self._keys.append(key)
            return _Slot(len(tensors) - 1)

        #: The dict, with a slot in the place of each of those tensors.
        self.outline = {key: nested.map_leaves(value, functools.partial(take, key)) for key, value in data.items()}
        super().__init__(tensors, on_every_rank)
        self.pending_keys = [self._keys[index] for index in self.pending]

    def get(self) -> Values:
        """Return the values that have been read, with a number for each scalar tensor. If they were lost, it is empty.

        A key is left out if its tensor was gone before it could be computed.
        """
        tensors = self.values
        if tensors is None:
            return {}

        def fill(leaf: object) -> object:
            if isinstance(leaf, _Slot):
                leaf = tensors[leaf]
            return leaf.item() if isinstance(leaf, Tensor) and leaf.numel() == 1 else leaf

        gone = {key for key, tensor in zip(self._keys, tensors, strict=True) if tensor is None}
        return {key: nested.map_leaves(value, fill) for key, value in self.outline.items() if key not in gone}
