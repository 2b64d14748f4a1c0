"""Measures a model that is on an XLA device.

The statistics are a small graph of their own, which runs after the step's graph, on values that are already computed.
So the training graph is not compiled again. Unless every rank is known to watch, the writer computes them on the host.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_wandb_xla.util import xla
from lightning_wandb_xla.watch import histogram, histogram_xla, xla_shards
from lightning_wandb_xla.watch.measure import FAULT, NOT_ALL, HandOver, LocalMeasurer
from lightning_wandb_xla.watch.xla_shards import Shard
from lightning_wandb_xla.xla import api
from lightning_wandb_xla.xla.snapshot import Snapshot

if TYPE_CHECKING:
    from lightning_wandb_xla.watch.watcher import Watcher
    from lightning_wandb_xla.xla.recorder import DeferringRecorder

_GONE = (
    "values that are cleared or changed between the optimizer's step and the next sync, unless every core calls it:"
    " keeping them would change this core's graph alone. Call watch() on every core, or before the launch"
)
_SPMD = (
    "an SPMD model on several hosts unless it knows that each host watches it. Call watch() before the model is moved"
    " to the device, or give the logger watch_model="
)


class XlaMeasurer(LocalMeasurer):
    """Hands snapshots to the recorder. Their statistics enter the row once they have been read."""

    #: The gradients that this rank may be alone in measuring, each with its count of changes before the update.
    _lone_gradients: dict[str, tuple[Tensor, int]] = {}

    def __init__(self, watcher: "Watcher", optimizer: Optimizer) -> None:
        super().__init__(watcher, optimizer)
        self._shards = xla_shards.find_fsdp_shards(watcher.model)
        self._everywhere = watcher.settings.everywhere or watcher.all_ranks_watch
        #: Only PJRT threads have a roll call.
        self._may_yet_learn = self._everywhere is None and watcher.rank

    def obstacle(self, parameter: Tensor) -> str | None:
        shard = self._shards.get(parameter)
        if shard and not shard.is_joined:
            # A roll call reaches the ranks of one host.
            has_other_hosts = self.watcher.session.rank_or_single().has_other_hosts
            if self.watcher.settings.is_from_option or (self._everywhere and not has_other_hosts):
                return None
            return "" if self._may_yet_learn else NOT_ALL
        if xla.is_spmd() and not self._everywhere:
            return _SPMD
        return super().obstacle(parameter)

    def measure(self, kind: str) -> HandOver:
        tensors = self.tensors(kind)
        if kind == "parameters" or self._everywhere:
            return self._summarize(kind, tensors)
        # To touch one that was clipped in place, before the optimizer does, would reorder this rank's graph alone.
        self._lone_gradients = {name: (tensor, tensor._version) for name, tensor in tensors.items()}
        return None

    def after_update(self) -> HandOver:
        if self._may_yet_learn:  # by the end of the first step, each rank has called `watch` if it will
            api.after_next_sync(api.wait_for_device)
            api.after_next_sync(self.watcher.take_roll_call)
        unchanged = {name: one for name, (one, version) in self._lone_gradients.items() if one._version == version}
        if len(unchanged) < len(self._lone_gradients):
            self.report.cannot_see(_GONE)
        return self._summarize("gradients", unchanged)

    def _summarize(self, kind: str, tensors: dict[str, Tensor]) -> HandOver:
        names, report = list(tensors), self.report
        if not names or not (report.client or self._everywhere):
            return None
        shards = [self._shards.get(self.parameters[name]) for name in names]
        summary = Summary(list(tensors.values()), bool(self._everywhere), shards)

        def add_to_row() -> None:  # only the writer keeps this, so it must not hold the measurer and its tensors
            if summary.fault:
                return report.cannot_see(FAULT, summary.fault)
            if None in summary.values:
                report.cannot_see(_GONE)
            report.add(kind, names, summary.values)

        keys = [(self.watcher, kind, *self.held)]
        recorder: DeferringRecorder = report.session.recorder  # type: ignore[assignment]  # since XLA is running
        work = add_to_row if report.client else None
        return lambda: recorder.when_read(summary, keys, work, 0)


class Summary(Snapshot):
    """A snapshot whose ``values`` are ``histogram.Stats``. The statistics take the place of a tensor's copy."""

    values: list[histogram.Stats | None]  # once it has been read
    #: Why the statistics could not be computed. It is no error of the script's, and so is not raised.
    fault: Exception | None = None

    def __init__(self, tensors: Sequence[Tensor], on_every_rank: bool, shards: Sequence[Shard | None]) -> None:
        self._shards = shards
        super().__init__(tensors, on_every_rank)

    def may_be_read_alone(self) -> bool:
        """Whether ``read`` needs nothing of any other rank. Over shards the graph has collectives."""
        has_started = all(map(api.is_computed, list(self._packs)))
        return not self.pending and (has_started or not (any(self._shards) or api.is_spmd_on_several_hosts()))

    def compute(self) -> None:
        with self._computing:
            self.pending = {}
            self.stop_borrowing()

    def _run(self, tensors: list[Tensor]) -> None:
        if all(map(api.is_computed, tensors)):
            return
        self.wait_for_dispatch()  # an error that is already there is the script's
        try:
            super()._run(tensors)
            self.wait_for_dispatch()  # or the script's sync would fail if the device has no memory for this
        except RuntimeError as error:
            self.fault, self._packs, self._sources = error, {}, []

    def _may_run_graphs(self) -> bool:
        return self.on_every_rank

    def _clone(self, tensor: Tensor) -> Tensor:
        """Clone it, except in eager mode: that would copy it, and measures it before anything can change."""
        return tensor if api.is_eager() else tensor.clone()

    def _pack(self, clones: dict[int, Tensor]) -> dict[Tensor, list[int]]:
        try:
            return {histogram_xla.compute(list(clones.values()), [self._shards[i] for i in clones]): list(clones)}
        except Exception as error:
            self.fault = error.with_traceback(None)  # which would keep the clones alive
            return {}

    def _unpack(self, pack: Tensor) -> Iterable[object]:
        return histogram_xla.decode(pack)

    def _to_host(self, clones: dict[int, Tensor]) -> dict[int, object]:
        """Measure the tensors on the host, one at a time to bound its memory."""
        read: Callable[[dict[int, Tensor]], dict[int, Any]] = super()._to_host
        return {index: histogram.stats(read({index: clone})[index]) for index, clone in clones.items()}
