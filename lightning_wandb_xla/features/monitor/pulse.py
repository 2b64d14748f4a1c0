"""Follows one core's training loop: its steps, its waits for data and its backward passes. It reads no tensor."""

import importlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_wandb_xla.features.monitor.beats import Beat, BeatFile
from lightning_wandb_xla.metrics import steps
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.upstream import patches, xla

#: By the thread that each follows.
_pulses: dict[int, tuple["Pulse", ...]] = {}
os.register_at_fork(after_in_child=_pulses.clear)


class Pulse:
    """Follows the calling thread's core. ``on_step`` gets each step's number, its seconds and its wait for data."""

    def __init__(self, folder: Path, core: Core, on_step: Callable[[int, float | None, float | None], None]) -> None:
        self._file, self._on_step, self.thread = BeatFile(folder, core.ordinal), on_step, threading.get_ident()
        self._beat = Beat(core.ordinal, os.getpid(), self.thread, core.world or 0, 0, 0, time.monotonic())
        self._began: float | None = None
        self._waited: float | None = None
        self.mend()
        _pulses[self.thread] = (*_pulses.get(self.thread, ()), self)
        steps.listen(self)
        patches.NEXT_BATCH.wrap(_next_batch)
        if xla.runtime() is not None:
            importlib.import_module(patches.NEXT_XLA_BATCH.modules[0])  # Lightning would, but only later
        patches.NEXT_XLA_BATCH.wrap(_next_batch)
        patches.BACKWARD.wrap(_backward)

    def mend(self) -> None:
        self._file.mend()
        self._file.write(self._beat)

    def stop(self) -> None:
        steps.forget(self)
        if others := tuple(other for other in _pulses.pop(self.thread, ()) if other is not self):
            _pulses[self.thread] = others
        self._file.remove()

    def move(self, **changes: Any) -> None:
        """Note that the core has made progress."""
        self._beat = self._beat._replace(moved_at=time.monotonic(), **changes)
        self._file.write(self._beat)

    def _advance(self, **changes: Any) -> None:
        self.move(position=self._beat.position + 1, **changes)

    def resume(self, step: int) -> None:
        """Note that training begins, or goes on after something that is no part of a step, such as validation."""
        self._began, self._waited = time.monotonic(), None
        self.move(step=step)

    def waited(self, seconds: float) -> None:
        self._waited = (self._waited or 0) + seconds
        self._advance()

    def arrive(self) -> None:
        if self._beat.arrived_in != self._beat.step:
            self._advance(arrived_in=self._beat.step, arrived_at=time.monotonic())

    def wants(self, optimizer: Optimizer) -> bool:
        return threading.get_ident() == self.thread

    def before_step(self, optimizer: Optimizer) -> None:
        pass

    def after_step(self, optimizer: Optimizer) -> None:
        step, began, waited = self._beat.step, self._began, self._waited
        self._began, self._waited = time.monotonic(), None
        self._advance(step=step + 1)
        self._on_step(step, began and self._began - began, waited)


def _next_batch(original: Any, *args: Any) -> Any:
    """Time the wait for a batch. It counts as progress, so that a loop without an optimizer raises no alarm."""
    start = time.monotonic()
    try:
        return original(*args)
    finally:
        for pulse in _pulses.get(threading.get_ident(), ()):
            pulse.waited(time.monotonic() - start)


def _backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        for pulse in _pulses.get(threading.get_ident(), ()):
            pulse.arrive()
    return original(*args, **kwargs)
