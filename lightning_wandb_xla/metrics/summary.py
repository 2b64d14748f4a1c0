"""A snapshot for ``watch``, of which only each tensor's statistics reach the host."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_wandb_xla.metrics import histogram
from lightning_wandb_xla.metrics.snapshot import Snapshot
from lightning_wandb_xla.upstream import xla, xla_tensors


class Summary(Snapshot):
    """Its ``values`` are ``histogram.Stats``. No tensor is copied: the statistics take the place of the copy.

    If every core makes it, each runs the statistics' graph. If not, the writer computes them on the host.
    """

    is_summary = True

    def __init__(self, tensors: Sequence[Tensor], on_every_core: bool) -> None:
        super().__init__(tensors, on_every_core)
        #: Why the statistics could not be computed. It is no error of the script's, and so is not raised.
        self.fault: Exception | None = None
        self._results: list[tuple[list[int], Tensor]] = []  # each with the indices of its tensors
        self._computing = threading.RLock()

    def may_be_read_alone(self) -> bool:
        """Over SPMD's shards the graph has collectives."""
        return not self.pending and not (self._clones and xla.is_spmd_on_several_hosts())

    def compute(self) -> None:
        self.pending = {}
        self.stop_borrowing()

    def stop_borrowing(self) -> None:
        if not self.on_every_core:
            return super().stop_borrowing()
        from lightning_wandb_xla.metrics import histogram_xla

        with self._computing:
            if indices := [index for index in self._clones if index not in self.pending]:
                try:
                    result = histogram_xla.compute([self._clones.pop(index) for index in indices])
                    xla_tensors.compute([result])
                    self.wait_for_dispatch()  # or the script's sync would fail if the device has no memory for this
                    self._results.append((indices, result))
                except Exception as error:
                    self.fault = error

    def read(self) -> None:
        self.stop_borrowing()
        for indices, result in self._results:
            from lightning_wandb_xla.metrics import histogram_xla

            stats = histogram_xla.decode(xla_tensors.read([result], is_deferred=True)[0])
            self._on_host.update(zip(indices, stats, strict=True))
        super().read()

    def _to_host(self, clones: dict[int, Tensor]) -> dict[int, Any]:
        """One tensor at a time, to bound the host's memory."""
        read = super()._to_host
        return {index: histogram.stats(read({index: clone})[index]) for index, clone in clones.items()}
