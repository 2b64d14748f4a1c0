"""Metrics that someone other than the run needs as plain numbers: a progress bar, or another logger."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_wandb_xla.metrics import backlog
from lightning_wandb_xla.metrics.backlog import Entry
from lightning_wandb_xla.metrics.snapshot import Snapshot
from lightning_wandb_xla.upstream import xla


def can_wait(value: object) -> bool:
    """Whether it is a scalar on an XLA device."""
    return isinstance(value, Tensor) and xla.holds(value) and value.numel() == 1


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


class Numbers:
    """A dict whose XLA scalars are read later, in one transfer."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._late = [key for key, value in data.items() if can_wait(value)]
        self._data = {key: None if can_wait(value) else _plain(value) for key, value in data.items()}
        self.keys = frozenset(data)
        self.snapshot = Snapshot([data[key] for key in self._late])

    def read_later(self, reader: object, is_wanted: bool) -> None:
        """Have the values read a few syncs from now.

        Every core calls it. ``reader`` tells one's keys from another's.
        """
        keys = frozenset((reader, self._late[index]) for index in self.snapshot.pending)
        backlog.of_this_core().hold(self.snapshot, keys, Entry(lambda: None, self.snapshot) if is_wanted else None)

    def has_arrived(self) -> bool:
        return not self.snapshot.is_unread

    def get(self) -> dict[str, Any] | None:
        """Return the values, or None if their step failed.

        Call it in the core's own thread: it may wait for the device.
        """
        if not self.has_arrived():
            backlog.of_this_core().read_now(self.snapshot)
        if (read := self.snapshot.values) is None:
            return None
        return {**self._data, **{key: tensor.item() for key, tensor in zip(self._late, read, strict=True)}}
