"""Cuts one core's work on XLA into steps of training and of evaluation, counts each, and traces a suspect one.

A training step ends with the optimizer's. An evaluation step lies between two batches of one loader, with no backward
pass. In a loop with no loader that we know, the script's own sync or Lightning's hook stands for the batch.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from lightning_wandb_xla.diagnosis.causes import Step
from lightning_wandb_xla.diagnosis.suspicion import Counts, Suspicion
from lightning_wandb_xla.diagnosis.trace import Trace
from lightning_wandb_xla.upstream import places, xla, xla_tensors


class Slowness:
    """Call each method in the core's own thread. ``find(cause, text)`` gets each finding."""

    def __init__(self, find: Callable[[str, str], None]) -> None:
        self.training, self.evaluation = Suspicion("training", find), Suspicion("evaluation", find)
        self._trace = Trace()
        self._traced: Suspicion | None = None
        self._at_step = self._at_batch = Counts.now(with_reads=False)
        self._has_synced = False
        # What has given a batch since the last backward pass.
        self._loaders: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stand_ins: set[object] = set()
        self._has_loader = False

    def on_backward(self) -> None:
        self._loaders.clear()
        self._stand_ins.clear()
        self._has_loader = False

    def on_optimizer_step(self) -> None:
        self.on_backward()
        now = Counts.now(self.training.wants_reads)
        self._end_step(self.training, now, now.since(self._at_step))

    def on_batch(self, loader: object, is_exhausted: bool) -> None:
        self._trace.note_batch()
        is_repeated = loader in self._loaders
        self._loaders.add(loader)
        self._has_loader = not is_exhausted
        self._on_turn(is_repeated)

    def on_sync(self) -> None:
        self._has_synced = True
        if not self._has_loader and (line := xla.line_that_syncs()) is not None:
            self.on_batch_without_loader(line)

    def on_batch_without_loader(self, source: object) -> None:
        # Of several syncs in a step, the first stands for the batch.
        if not self._has_loader and (not self._stand_ins or source in self._stand_ins):
            self._on_turn(is_repeated=source in self._stand_ins)
            self._stand_ins.add(source)

    def _on_turn(self, is_repeated: bool) -> None:
        now = Counts.now(with_reads=is_repeated and self.evaluation.wants_reads)
        counts, self._at_batch = now.since(self._at_batch), now
        if is_repeated and counts.has_work:  # else the batch was fetched ahead
            self._end_step(self.evaluation, now, counts)

    def _end_step(self, loop: Suspicion, now: Counts, counts: Counts) -> None:
        calls = self._trace.stop()
        if self._traced is loop and calls:
            step = Step(calls, self._has_synced or xla_tensors.is_eager(), has_compiled=counts.compiles > 0)
            loop.add_traced(step, ends_at=places.place(places.stack_of(sys._getframe())))
        loop.add_counts(counts)
        self._at_step, self._has_synced = now, False
        self._traced = loop if loop.wants_trace else None
        if loop.wants_trace:
            self._trace.start(loop.counters)

    def stop(self) -> None:
        self._trace.stop()
        self.training.conclude()
        self.evaluation.conclude()
