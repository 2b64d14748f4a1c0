"""Follows one core's training loop: its steps, its waits for data and its backward passes. It reads no tensor."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from lightning_wandb_xla.diagnosis.loop import Follower
from lightning_wandb_xla.features.monitor.beats import Beat, BeatFile
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.upstream import xla_counters, xla_waits


class Pulse(Follower):
    """Follows the calling thread's core. ``on_step`` gets each step's seconds and its wait for data."""

    def __init__(self, folder: Path, core: Core, on_step: Callable[[float | None, float | None], None]) -> None:
        self._file, self._on_step = BeatFile(folder, core.ordinal), on_step
        self._began: float | None = None
        self._waited: float | None = None
        self._has_arrived = False
        self._device_wait_before_step = xla_waits.seconds()
        self._compiles, self._compiled_at = xla_counters.compiles_begun_and_ended(), 0.0
        self.follow()
        self.beat = Beat(core.ordinal, os.getpid(), self.thread, core.world or 0, 0, 0, time.monotonic())
        self.look()

    def look(self) -> None:
        """Note a compile that is in progress, and mend the file. Another thread calls it, as the core's is busy."""
        (begun, ended), (begun_before, ended_before) = xla_counters.compiles_begun_and_ended(), self._compiles
        if begun - begun_before > ended - ended_before:
            self._compiled_at = time.monotonic()
        self._file.mend()
        self._file.write(self.beat._replace(compiled_at=self._compiled_at))

    def stop(self) -> None:
        super().stop()
        self._file.remove()

    def move(self, **changes: Any) -> None:
        """Note that the core has made progress."""
        self._compiles = xla_counters.compiles_begun_and_ended()
        self.beat = self.beat._replace(moved_at=time.monotonic(), **changes)
        self._file.write(self.beat)

    def _advance(self, **changes: Any) -> None:
        self.move(position=self.beat.position + 1, **changes)

    def resume(self, step: int) -> None:
        """Note that training begins, or goes on after something that is no part of a step, such as validation."""
        self._begin_step()
        self.move(step=step)

    def _begin_step(self) -> None:
        self._began, self._waited, self._has_arrived = time.monotonic(), None, False
        self._device_wait_before_step = xla_waits.seconds()

    def on_batch(self, loader: object, waited: float, is_exhausted: bool) -> None:
        """It counts as progress, so that a loop without an optimizer raises no alarm."""
        self._waited = (self._waited or 0) + waited
        self._advance()

    def on_backward(self) -> None:
        if not self._has_arrived:
            self._has_arrived = True
            began = self.beat.moved_at if self._began is None else self._began
            device_wait = xla_waits.seconds() - self._device_wait_before_step
            self._advance(lead_time=max(0, time.monotonic() - began - device_wait))

    def before_sync(self) -> None:
        # The two counters drift apart, so only what they do from here on says whether this sync compiles.
        self._compiles = xla_counters.compiles_begun_and_ended()

    def after_step(self, optimizer: Optimizer) -> None:
        seconds, waited = None if self._began is None else time.monotonic() - self._began, self._waited
        self._begin_step()
        self._advance(step=self.beat.step + 1)
        self._on_step(seconds, waited)
