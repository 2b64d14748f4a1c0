"""Does a run's work off the training thread.

Guaranteed: jobs run one at a time and in order; memory is bounded; no caller waits past a deadline; each row either
has its job run to the end or is counted as lost. Not guaranteed: that jobs run if the process is killed, or in a forked
child.
"""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from lightning_wandb_xla import deadline, notices

LIMIT = 10_000
#: How long a caller waits while no job ends.
DEADLINE = 30.0
PACE_DEADLINE = 2.0
#: The longest that a quick job lingers.
LINGER = 0.5

Job = Callable[[], None]


class _Queued(NamedTuple):
    job: Job
    rows: int


class Sender:
    """Runs jobs in order on one background thread. It calls ``lose(cause, rows)`` for each loss."""

    def __init__(self, lose: Callable[[str, int], None]) -> None:
        self._lose = lose
        self._jobs: collections.deque[_Queued] = collections.deque()  # the first is being done
        lock = threading.RLock()
        self._progress, self._arrival = threading.Condition(lock), threading.Condition(lock)
        self._done = self._queued_at_last_step = 0
        self._gave_up_on: dict[float, int] = {}  # for each deadline, the last job that outlasted it
        self._is_closed = False
        self._thread: Future[None] | None = None

    @property
    def waiting_rows(self) -> int:
        with self._progress:
            return sum(queued.rows for queued in self._jobs)

    def put(self, job: Job, rows: int = 1, is_quick: bool = False) -> None:
        """Queue a job. A quick one lingers until the next comes, since to wake the thread costs more than the job."""
        with self._progress:
            has_room = self._wait(self._done + len(self._jobs) - LIMIT + 1, DEADLINE)
            if has_room and not self._is_closed:
                self._jobs.append(_Queued(job, rows))
                if not is_quick or len(self._jobs) > 1:
                    self._arrival.notify()
                if self._thread is None or self._thread.done():
                    self._thread = deadline.start(self._work)
                return
        self._lose("they came as the run was ending" if has_room else "wandb has stopped taking rows", rows)

    def keep_pace(self) -> None:
        """Wait for the rows of the step before last, so that few are here for a SIGKILL to cost.

        Call it once a step.
        """
        with self._progress:
            target, self._queued_at_last_step = self._queued_at_last_step, self._done + len(self._jobs)
            self._wait(target, PACE_DEADLINE)

    def flush(self) -> bool:
        with self._progress:
            return self._wait(self._done + len(self._jobs), DEADLINE)

    def close(self) -> None:
        with self._progress:
            rows, self._is_closed = self.waiting_rows, True
            self._jobs.clear()
            self._arrival.notify()
            self._progress.notify_all()
        self._lose("wandb had not taken them when the run ended", rows)

    def _wait(self, target: int, seconds: float) -> bool:
        """Wait until that many jobs are done, but not a second time for one that has outlasted this deadline."""
        while self._done < target and not self._is_closed:
            job = self._done
            self._arrival.notify()
            if self._gave_up_on.get(seconds) == job or not (self._progress.wait(seconds) or self._done > job):
                self._gave_up_on[seconds] = job
                return False
        return True

    def _work(self) -> None:
        while True:
            with self._progress:
                while not self._jobs and not self._is_closed:
                    self._arrival.wait(LINGER)
                if self._is_closed:
                    return
                job, rows = self._jobs[0]
            try:
                job()
            except Exception as error:
                notices.log.error("Could not send a row", exc_info=error)
                self._lose(f"of a {type(error).__name__} ({error})", 0 if self._is_closed else rows)
            del job  # it may hold a large value
            with self._progress:
                if not self._is_closed:
                    self._jobs.popleft()
                self._done += 1
                self._progress.notify_all()
