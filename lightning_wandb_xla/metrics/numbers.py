"""Metrics that someone other than the run needs as plain numbers: a progress bar, or another logger."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_wandb_xla.metrics.deferred import Reading
from lightning_wandb_xla.upstream import xla


def can_wait(value: object) -> bool:
    """Whether it is a scalar on an XLA device."""
    return isinstance(value, Tensor) and xla.holds(value) and value.numel() == 1


class Numbers:
    """A dict whose XLA scalars are read later, in one transfer."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._late = [key for key, value in data.items() if can_wait(value)]
        self._data = {
            key: None if key in self._late else value.item() if isinstance(value, Tensor) else value
            for key, value in data.items()
        }
        self.keys = frozenset(data)
        self.reading = Reading([data[key] for key in self._late], will_read=True)

    def get(self) -> dict[str, Any]:
        """In the core's own thread. It waits for the device unless the reading is done."""
        self.reading.hand_over()
        read = self.reading.read()
        return {**self._data, **{key: tensor.item() for key, tensor in zip(self._late, read, strict=True)}}
