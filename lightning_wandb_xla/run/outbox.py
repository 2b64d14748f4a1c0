"""Does a run's work off the training thread.

Guaranteed: jobs run one at a time and in order; memory is bounded; no caller waits past a deadline; every job that is
dropped or that raises is reported. Not guaranteed: that jobs run if the process is killed, or in a forked child.
"""

import queue
import threading
from collections.abc import Callable

LIMIT = 10_000
#: How long a caller waits while no job ends.
DEADLINE = 30.0
PACE_DEADLINE = 2.0


class Outbox:
    def __init__(self, lose: Callable[[str], None]) -> None:
        self._lose = lose
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._progress = threading.Condition()
        self._queued = self._done = self._queued_at_last_step = 0
        self._stuck_at = -1
        self._thread = threading.Thread(target=self._work, name="lightning-wandb-xla-outbox", daemon=True)
        self._thread.start()

    def put(self, job: Callable[[], None]) -> None:
        if self._queued - self._done >= LIMIT and not self._wait(self._queued - LIMIT + 1, DEADLINE, patient=False):
            self._lose("wandb has stopped taking rows")
            return
        with self._progress:
            self._queued += 1
            self._jobs.put(job)

    def keep_pace(self) -> None:
        """Call once a step. Waits for the rows of the step before last, so that a SIGKILL costs two steps at most."""
        target, self._queued_at_last_step = self._queued_at_last_step, self._queued
        if self._done < target:
            self._wait(target, PACE_DEADLINE, patient=False)

    def flush(self) -> bool:
        return self._wait(self._queued, DEADLINE, patient=True)

    def close(self) -> None:
        for _ in range(self._queued - self._done):
            self._lose("wandb had not taken them when the run ended")
        self._jobs.put(None)
        self._thread.join(1)

    def _wait(self, target: int, deadline: float, patient: bool) -> bool:
        """An impatient caller does not wait again for a job that has already outlasted a deadline."""
        with self._progress:
            while self._done < target:
                before = self._done
                if (self._stuck_at == before and not patient) or not (
                    self._progress.wait(deadline) or self._done > before
                ):
                    self._stuck_at = before
                    return False
        return True

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except Exception as error:
                self._lose(f"of a {type(error).__name__} ({error})")
            del job  # it may hold device memory
            with self._progress:
                self._done += 1
                self._progress.notify_all()
