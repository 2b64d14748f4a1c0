"""One rank's ``health/`` values. They come from clocks and XLA's counters alone."""

import time

from torch.optim import Optimizer

from lightning_wandb_xla import loop
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.rank import Rank, seen_threads
from lightning_wandb_xla.stalls import heartbeat
from lightning_wandb_xla.util import xla

#: After 20 steps, spend at most 1/500 of the time on the slow readings.
_FIRST_STEPS, _SLOW_READINGS_FACTOR = 20, 500


class StepMetrics(loop.StepTimer):
    """Measures one rank's steps, in that rank's thread."""

    follows_loop = True
    #: The steps so far, and how many there were at the last row and at the last count of reads.
    steps = _steps_at_row = _steps_at_reads = 0
    #: XLA's counters: the compiles at the start, and the others as last read.
    _compiles = _fallbacks = _reads = 0
    #: Two sums since the last row, and a time by ``time.monotonic``.
    _new_fallbacks = _new_data_wait = _next_slow_reading = 0.0
    _reads_before_pause: float | None = None

    def __init__(self, job: Job, rank: Rank) -> None:
        self._job, self._rank = job, rank
        if xla.is_running():
            from lightning_wandb_xla.xla import counters

            self._compiles = counters.compiles()

    def on_resume(self, step: int) -> None:
        """Start counting anew, since what XLA has done since the last step was no part of a step."""
        super().on_resume(step)
        self._count_fallbacks()
        self._count_reads()

    def on_pause(self) -> None:
        """Count the steps' reads now, since those of validation or of an epoch's end are about to follow."""
        if self._reads_before_pause is None:
            self._reads_before_pause = self._count_reads()

    def after_step(self, optimizer: Optimizer) -> None:
        self._reads_before_pause = None
        self.steps += 1
        self._new_data_wait += self.data_wait
        if self.began_at:
            self._new_fallbacks += self._count_fallbacks()
            super().after_step(optimizer)
        else:  # the first, which has the model's set-up before it
            self.on_resume(0)

    def _count_fallbacks(self) -> int:
        before = self._fallbacks
        if xla.is_running():
            from lightning_wandb_xla.xla import counters

            self._fallbacks = sum(counters.fallbacks().values())
        return self._fallbacks - before

    def _count_reads(self) -> float | None:
        """Return the reads a step since the last count."""
        before, steps = self._reads, self.steps - self._steps_at_reads
        if not xla.is_running():
            return None
        from lightning_wandb_xla.xla import counters

        self._reads, self._steps_at_reads = max(before, counters.reads()), self.steps
        return _for_one_rank(self._reads - before, steps)

    def take(self) -> dict[str, float]:
        """Return the values for the steps since the last call, or nothing if there were none."""
        steps, self._steps_at_row = self.steps - self._steps_at_row, self.steps
        if not steps:
            return {}
        values = {"input_wait": self._new_data_wait / steps or None}
        if xla.is_running():
            from lightning_wandb_xla.xla import counters

            values["compiles"] = counters.compiles() - self._compiles
            values["cpu_fallbacks"] = _for_one_rank(self._new_fallbacks, self.timed_steps)
        values["step_time"] = self.take_step_time()
        self._new_fallbacks = self._new_data_wait = 0
        start = time.monotonic()
        if start >= self._next_slow_reading or self.steps <= _FIRST_STEPS:
            reads = self._count_reads() if self._reads_before_pause is None else self._reads_before_pause
            values.update(self._slowest_rank(), blocking_reads=reads)
            self._next_slow_reading = start + _SLOW_READINGS_FACTOR * (time.monotonic() - start)
        return {f"health/{name}": value for name, value in values.items() if value is not None}

    def _slowest_rank(self) -> dict[str, int | None]:
        """Find the rank that took longest to come to its backward pass. Collectives give all the same step time."""
        job, rank, name = self._job, self._rank, "slowest_core"
        beats = heartbeat.read(job.folder.path) + heartbeat.of_other_hosts(job)
        lead_times = {beat.rank: beat.lead_time for beat in beats if beat.lead_time >= 0}
        if rank.is_global_zero and rank.has_other_hosts:
            if not job.mirror.reaches(rank):
                name += "_on_host"
            elif len(lead_times) != rank.world_size:
                return {}
        return {name: max(lead_times, key=lead_times.__getitem__, default=None)}


def _for_one_rank(count: float, steps: int) -> float | None:
    """Return a count for one step of one rank. The threads of a process share XLA's counters."""
    return count / steps / (len(seen_threads) or 1) if steps else None
