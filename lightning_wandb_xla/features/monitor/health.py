"""One core's ``health/`` values, and the warnings that go with them. They come from clocks and XLA's counters alone."""

import time
from collections.abc import Callable
from pathlib import Path

from lightning_wandb_xla.features.monitor import beats
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import xla, xla_counters

#: Every job compiles in its first steps, and in a few later ones: a smaller last batch, a watched step, a checkpoint.
WARM_UP, MOST_COMPILING_STEPS = 5, 6
#: A reading that takes a while is repeated only once this many times as long has passed.
_MIN_INTERVAL_FACTOR = 500


class _Mean:
    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add(self, value: float | None, count: int = 1) -> None:
        if value is not None:
            self._total, self._count = self._total + value, self._count + count

    def take(self) -> float | None:
        mean, self._total, self._count = self._total / self._count if self._count else None, 0.0, 0
        return mean


class Health:
    """Measures one core's steps, in that core's thread. ``warn(cause, message)`` tells the user once."""

    def __init__(self, folder: Path, warn: Callable[[str, str], None]) -> None:
        self._folder, self._warn = folder, warn
        self._times, self._waits, self._fallbacks = _Mean(), _Mean(), _Mean()
        self._steps = self._steps_at_row = self._steps_at_count = 0
        self._compiling_steps: list[int] = []
        self._next_look = 0.0
        self._first_compiles = xla.compile_count()
        self.resume()

    def resume(self) -> None:
        """Start counting anew, since what XLA has done since the last step was no part of a step."""
        self._compiles, self._ops, self._reads = xla.compile_count(), xla_counters.fallbacks(), xla_counters.reads()
        self._steps_at_count = self._steps

    def on_step(self, step: int, seconds: float | None, waited: float | None) -> None:
        self._steps += 1
        self._times.add(seconds)
        self._waits.add(waited)
        if xla.runtime() is not None and seconds is None:  # the first, which has the model's set-up before it
            self.resume()
        elif xla.runtime() is not None:
            self._count_compiles(step)
            self._count_fallbacks()

    def _count_compiles(self, step: int) -> None:
        before, self._compiles = self._compiles, xla.compile_count()
        if self._compiles > before and self._steps > WARM_UP and len(self._compiling_steps) < MOST_COMPILING_STEPS:
            self._compiling_steps.append(step - 1)  # a step's graph is compiled after its optimizer's step
            if len(self._compiling_steps) == MOST_COMPILING_STEPS:
                self._warn(
                    "recompiling",
                    f"XLA keeps recompiling: it did at steps {', '.join(map(str, self._compiling_steps))}. The usual"
                    " cause is a shape that changes from step to step. Pad each batch to one of a few fixed shapes,"
                    " pass drop_last=True, and use torch.where in place of a boolean mask.",
                )

    def _count_fallbacks(self) -> None:
        before, self._ops = self._ops, xla_counters.fallbacks()
        self._fallbacks.add((sum(self._ops.values()) - sum(before.values())) / _cores_here())
        for name in (name for name, count in self._ops.items() if count > before.get(name, 0)):
            self._warn(
                name,
                f"{name} falls back to the CPU, since XLA has no form of it. Each call waits for the device and copies"
                " its tensors there and back. Use an operation whose result has a fixed shape, or move it out of the"
                " step.",
            )

    def values(self) -> dict[str, float]:
        """Return the values for the steps since the last call, or nothing if there were none."""
        if self._steps == self._steps_at_row:
            return {}
        self._steps_at_row = self._steps
        values = {"step_time": self._times.take(), "input_wait": self._waits.take()}
        if xla.runtime() is not None:
            values |= {"compiles": xla.compile_count() - self._first_compiles, "cpu_fallbacks": self._fallbacks.take()}
        if (start := time.monotonic()) >= self._next_look or self._steps <= 4 * WARM_UP:
            values |= {"slowest_core": beats.slowest(beats.read(self._folder)), "blocking_reads": self._reads_a_step()}
            self._next_look = start + _MIN_INTERVAL_FACTOR * (time.monotonic() - start)
        return {f"health/{name}": value for name, value in values.items() if value is not None}

    def _reads_a_step(self) -> float | None:
        if xla.runtime() is None or not (steps := self._steps - self._steps_at_count):
            return None
        before, self._reads, self._steps_at_count = self._reads, max(self._reads, xla_counters.reads()), self._steps
        return (self._reads - before) / steps / _cores_here()


def _cores_here() -> int:
    """Return how many cores share this process, and so XLA's counters."""
    return len(cores.seen) or 1
