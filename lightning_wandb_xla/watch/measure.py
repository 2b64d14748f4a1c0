"""Makes the row of one optimizer step, and measures the tensors that the writer holds whole on a CPU or a GPU."""

import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer

from lightning_wandb_xla.client.rows import STEP_KEY, Row, RowKind, Values
from lightning_wandb_xla.util.log import log
from lightning_wandb_xla.util.torch import is_sharded
from lightning_wandb_xla.watch import histogram

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_wandb_xla.watch.watcher import Watcher

#: Work that may raise the device's error. That is the script's, and so must not become a warning.
HandOver = Callable[[], None] | None

# Each of these ends the sentence "watch() cannot see".
NOT_ALL = (
    "sharded parameters such as {!r} unless it knows that every rank watches them. Call watch() on every rank, or give"
    " the logger watch_model=, which a TPU pod needs"
)
FAULT = "this step's values, because of {!r}"


class StepReport:
    """One step's values and warnings. It holds no XLA tensor, so the writer alone may keep it across a sync."""

    def __init__(self, watcher: "Watcher", optimizer: Optimizer) -> None:
        self.session = watcher.session
        #: None unless this rank logs the row.
        self.client = None if watcher.is_stopped else self.session.writer_client()
        self.values: Values = {}
        self._prefix = f"graph_{watcher.settings.index}" if watcher.settings.index else ""
        #: A fused optimizer gets gradients that are too large by this factor, and unscales them by itself.
        self._scale = getattr(optimizer, "grad_scale", None)

    def add(self, kind: str, names: Iterable[str], found: Iterable[histogram.Stats | None]) -> None:
        scale = float(self._scale) if kind == "gradients" and self._scale else 1
        for name, stats in zip(names, found, strict=True):
            if stats:
                self.values |= stats.divided_by(scale).as_row(kind, self._prefix + name)

    def cannot_see(self, what: str, detail: object = None) -> None:
        """Warn on the writer, once for each ``what``, into which ``detail`` is formatted."""
        if self.client and what:
            self.session.warnings.warn_once(what, f"watch() cannot see {what.format(detail)}.")

    def run(self, work: Callable[..., HandOver], *args: object) -> None:
        """Do some of the step's work, and turn a fault in it into a warning. Then do what it hands over."""
        try:
            hand_over = work(*args)
        except Exception as error:
            log.error("Could not watch a step", exc_info=error)
            return self.cannot_see(FAULT, error)
        if hand_over:
            hand_over()

    def log(self, trainer: "Trainer | None", optimizer: Optimizer) -> None:
        """Log the row, after those that came before it. On XLA, its values are there only by then."""
        row, client = Row({"_timestamp": time.time()}, kind=RowKind.MERGE_INTO_NEXT), self.client
        if not client:
            return
        if trainer:
            row.data[STEP_KEY] = trainer.fit_loop.epoch_loop._batches_that_stepped
        if not getattr(optimizer, "found_inf", False):  # a scaler's overflow is routine, and its step is skipped
            self.session.plugins.each(lambda plugin: plugin.on_row(row, self.session.rank_or_single()))

        def send() -> None:
            if self.values:
                row.data |= self.values
                if row.on_read:
                    row.on_read(row.data)
                client.add(row)

        self.session.recorder.after_rows(send, rows=1)


class LocalMeasurer:
    """Fills one step's report. Every rank has one, but only the writer's does any work."""

    def __init__(self, watcher: "Watcher", optimizer: Optimizer) -> None:
        self.watcher, self.report = watcher, StepReport(watcher, optimizer)
        self.parameters, self.held = watcher.parameters(), watcher.held_by(optimizer)

    def tensor_of(self, kind: str, name: str) -> Tensor | None:
        """Return a parameter, or its gradient if this optimizer uses that."""
        return self.parameters[name] if kind == "parameters" else getattr(self.held.get(name), "grad", None)

    def tensors(self, kind: str) -> dict[str, Tensor]:
        """Return the tensors to measure by their parameters' names, and warn of those that are left out."""
        found = {}
        for name, parameter in self.parameters.items():
            obstacle = "complex parameters such as {!r}" if parameter.is_complex() else self.obstacle(parameter)
            tensor = self.tensor_of(kind, name)
            if obstacle is not None:
                self.report.cannot_see(obstacle, name)
            elif tensor is not None and tensor.numel():
                found[name] = tensor
        return found

    # What a subclass may do otherwise

    def obstacle(self, parameter: Tensor) -> str | None:
        """Return why ``tensors`` must leave this one out, which is empty if no warning is due, or else None."""
        if is_sharded(parameter):
            return "parameters such as {!r}, which FSDP or DeepSpeed has flattened or cut up"
        return None

    def measure(self, kind: str) -> HandOver:
        """Measure the gradients as the optimizer gets them, or the parameters after the update."""
        if self.report.client:
            tensors = self.tensors(kind)
            self.report.add(kind, tensors, histogram.stats_of_all(list(tensors.values())))
        return None

    def after_update(self) -> HandOver:
        """Hear that the optimizer has made its first update, or that of a watched step."""
        return None
