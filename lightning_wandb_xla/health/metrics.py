"""One core's ``health/`` values. They come from clocks and XLA's counters alone."""

import time

from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.features.monitor import beats, remote
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import xla, xla_counters

#: After so many steps, a reading that takes a while is repeated only once so many times as long has passed.
_FIRST_STEPS, _MIN_INTERVAL_FACTOR = 20, 500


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
    """Measures one core's steps, in that core's thread."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._times, self._waits, self._fallbacks = _Mean(), _Mean(), _Mean()
        self._steps = self._steps_at_row = self._steps_at_count = 0
        self._next_look = 0.0
        self._first_compiles = xla_counters.compiles()
        self.resume()

    def resume(self) -> None:
        """Start counting anew, since what XLA has done since the last step was no part of a step."""
        self._ops, self._reads = sum(xla_counters.fallbacks().values()), xla_counters.reads()
        self._steps_at_count = self._steps

    def on_step(self, seconds: float | None, waited: float | None) -> None:
        self._steps += 1
        self._times.add(seconds)
        self._waits.add(waited)
        if xla.runtime() is not None and seconds is None:  # the first, which has the model's set-up before it
            self.resume()
        elif xla.runtime() is not None:
            before, self._ops = self._ops, sum(xla_counters.fallbacks().values())
            self._fallbacks.add((self._ops - before) / _cores_here())

    def values(self) -> dict[str, float]:
        """Return the values for the steps since the last call, or nothing if there were none."""
        if self._steps == self._steps_at_row:
            return {}
        self._steps_at_row = self._steps
        values = {"step_time": self._times.take(), "input_wait": self._waits.take()}
        if xla.runtime() is not None:
            values["compiles"] = xla_counters.compiles() - self._first_compiles
            values["cpu_fallbacks"] = self._fallbacks.take()
        if (start := time.monotonic()) >= self._next_look or self._steps <= _FIRST_STEPS:
            values |= {**self._slowest_core(), "blocking_reads": self._reads_a_step()}
            self._next_look = start + _MIN_INTERVAL_FACTOR * (time.monotonic() - start)
        return {f"health/{name}": value for name, value in values.items() if value is not None}

    def _slowest_core(self) -> dict[str, int | None]:
        channel, here = self._channel, beats.of_cores(self._channel.folder.path)
        if channel.is_companion or not channel.folder.has(notes.OTHER_HOSTS):
            return {"slowest_core": beats.slowest(here)}
        if not channel.knows_all_hosts:
            return {"slowest_core_on_host": beats.slowest(here)}
        heard = [beat for beat in here + remote.beats(channel.folder) if beat.lead_time >= 0]
        return {"slowest_core": beats.slowest(heard) if here and len(heard) == here[0].world else None}

    def _reads_a_step(self) -> float | None:
        if xla.runtime() is None or not (steps := self._steps - self._steps_at_count):
            return None
        before, self._reads, self._steps_at_count = self._reads, max(self._reads, xla_counters.reads()), self._steps
        return (self._reads - before) / steps / _cores_here()


def _cores_here() -> int:
    """Return how many cores share this process, and so XLA's counters."""
    return len(cores.seen) or 1
