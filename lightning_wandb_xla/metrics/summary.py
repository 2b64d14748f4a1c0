"""A snapshot for ``watch``, of which only each tensor's statistics reach the host."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from lightning_wandb_xla.metrics import histogram
from lightning_wandb_xla.metrics.snapshot import Snapshot
from lightning_wandb_xla.upstream import xla, xla_tensors
from lightning_wandb_xla.upstream.xla_fsdp import Shard


class Summary(Snapshot):
    """A snapshot that is read as statistics.

    Its ``values`` are ``histogram.Stats``. No tensor is copied: the statistics take the place of the copy. If every
    core makes it, each runs the statistics' graph. If not, the writer computes them on the host.
    """

    def __init__(self, tensors: Sequence[Tensor], on_every_core: bool, shards: Sequence[Shard | None]) -> None:
        self._shards = shards
        #: Why the statistics could not be computed. It is no error of the script's, and so is not raised.
        self.fault: Exception | None = None
        super().__init__(tensors, on_every_core)

    def may_be_read_alone(self) -> bool:
        """Whether ``read`` needs nothing of any other core. Over shards the graph has collectives."""
        has_started = all(xla_tensors.is_computed(pack) for _, pack in self._packs)
        return not self.pending and (has_started or not (any(self._shards) or xla.is_spmd_on_several_hosts()))

    def compute(self) -> None:
        with self._computing:
            self.pending = {}
            self.stop_borrowing()

    def _run(self, tensors: list[Tensor]) -> None:
        if all(map(xla_tensors.is_computed, tensors)):
            return
        self.wait_for_dispatch()  # an error that is already there is the script's
        try:
            super()._run(tensors)
            self.wait_for_dispatch()  # or the script's sync would fail if the device has no memory for this
        except RuntimeError as error:
            self.fault, self._packs, self._sources = error, [], []

    def _may_run_graphs(self) -> bool:
        return self.on_every_core

    def _clone(self, tensor: Tensor) -> Tensor:
        """Clone it, except in eager mode: that would copy it, and measures it before anything can change."""
        return tensor if xla_tensors.is_eager() else tensor.clone()

    def _pack(self, clones: dict[int, Tensor]) -> list[tuple[list[int], Tensor]]:
        from lightning_wandb_xla.metrics import histogram_xla

        try:
            return [(list(clones), histogram_xla.compute(list(clones.values()), [self._shards[i] for i in clones]))]
        except Exception as error:
            self.fault = error.with_traceback(None)  # which would keep the clones alive
            return []

    def _unpack(self, pack: Tensor) -> Iterable[Any]:
        from lightning_wandb_xla.metrics import histogram_xla

        return histogram_xla.decode(pack)

    def _to_host(self, clones: dict[int, Tensor]) -> dict[int, Any]:
        """Measure the tensors on the host, one at a time to bound its memory."""
        read = super()._to_host
        return {index: histogram.stats(read({index: clone})[index]) for index, clone in clones.items()}
