"""Measures a model that is on an XLA device.

The statistics are a small graph of their own, which runs after the step's graph, on values that are already computed.
So the training graph is not compiled again. Unless every rank is known to watch, the writer computes them on the host.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_wandb_xla.util import xla
from lightning_wandb_xla.watch import histogram, histogram_xla, xla_shards
from lightning_wandb_xla.watch.measure import FAULT, NOT_ALL, HandOver, LocalMeasurer
from lightning_wandb_xla.watch.xla_shards import Shard
from lightning_wandb_xla.xla import api
from lightning_wandb_xla.xla.snapshot import Pack, Places, Snapshot, wait_for_dispatch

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
            if any(stats and math.isnan(stats.norm) for stats in summary.values):
                return report.cannot_see(FAULT, RuntimeError("a rank could not measure its shards"))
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
        #: The statistics of the computed clones, once their graph has been traced and until it is started.
        self._traced: list[Tensor] = []
        super().__init__(tensors, on_every_rank)

    def shares_graphs(self) -> bool:
        return False

    def unchecked(self) -> list[Tensor]:
        return self._traced + super().unchecked()

    def may_be_read_alone(self) -> bool:
        """Whether a read needs nothing of any other rank. Over shards the graph has collectives."""
        return not self.pending and not (self._clones and (any(self._shards) or api.is_spmd_on_several_hosts()))

    def is_ready(self) -> bool:
        return not self._clones and super().is_ready()

    def compute(self) -> None:
        with self._computing:
            if any(self._shards):  # or each of their graphs would run the backward pass
                api.compute(self.pending_clones())
            self.pending = {}
            self.stop_borrowing()

    def locate(self) -> Places:
        self.stop_borrowing()
        return super().locate()

    def release(self) -> None:
        self._traced = []
        super().release()

    def _take(self, tensors: dict[int, Tensor]) -> None:
        super()._take(tensors)
        # Now, since the device may be idle by the time that the graph is started. But FSDP's parts take several graphs.
        if not self.pending and not any(self._shards):
            self._trace()

    def _trace(self) -> None:
        clones = self.computed_clones()
        if clones and self.on_every_rank and not self._traced and not self.fault:
            with self._keeping_fault():
                self._traced = [histogram_xla.compute(list(clones.values()), [self._shards[i] for i in clones])]

    def stop_borrowing(self) -> None:
        with self._computing:
            indices = list(self.computed_clones())
            if not indices or not self.on_every_rank:
                return super().stop_borrowing()
            wait_for_dispatch([self])  # an error that is already there is the script's
            self._trace()
            with self._keeping_fault():
                api.compute(self._traced)
                wait_for_dispatch([self])  # or the script's sync would fail if the device has no memory for this
            if self._traced:
                pack = Pack(self._traced.pop(), histogram_xla.decode)
                return self.move_to({index: (pack, position) for position, index in enumerate(indices)})
            self._forget_clones(indices)
            self.move_to({})

    @contextlib.contextmanager
    def _keeping_fault(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault, self._traced = error.with_traceback(None), []  # either would keep the graph's tensors alive

    def _clone(self, tensor: Tensor) -> Tensor:
        """Clone it, except in eager mode: that would copy it, and measures it before anything can change."""
        return tensor if api.is_eager() else tensor.clone()

    def _to_host(self, clones: dict[int, Tensor]) -> dict[int, Any]:
        """Measure the tensors on the host, one at a time to bound its memory."""
        read = super()._to_host
        return {index: histogram.stats(read({index: clone})[index]) for index, clone in clones.items()}
