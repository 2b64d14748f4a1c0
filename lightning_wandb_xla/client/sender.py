"""Does a run's work off the training thread.

Guaranteed: jobs run one at a time and in order; memory is bounded; no caller waits past a deadline; each row either
has its job run to the end or is counted as lost. Not guaranteed: that jobs run if the process is killed, or in a forked
child.
"""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future

from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.log import WarningCache, log, say
from lightning_wandb_xla.util.timeouts import timeouts

LIMIT = 10_000
#: The longest that a quick job lingers.
LINGER = 0.5

NOT_COMPUTED = "their step failed, or had not run when the core stopped"


class LostRows:
    """Counts the rows of one process that did not reach the run, and tells the user how many and why."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._reported: collections.Counter[str] = collections.Counter()
        self._lock, self._warnings = threads.new_lock(), WarningCache()

    def add(self, cause: str, rows: int = 1, warn: bool = True) -> None:
        """Count lost rows. ``cause`` follows the word "because", and its details go in brackets."""
        kind = cause.partition(" (")[0]
        with self._lock:
            self._counts[kind] += rows
        if rows and warn:
            self._warnings.warn_once(
                kind, f"Rows are being lost because {cause}. The run's 'lost_rows' will count them."
            )

    def report(self, waiting: int, held: int) -> int:
        """Say the count if it has changed, and return it. The ``waiting`` and ``held`` rows count as lost for now."""
        on_their_way = collections.Counter({"wandb or the device had stopped answering": waiting, NOT_COMPUTED: held})
        with self._lock:
            counts = self._counts + on_their_way
        if counts and counts != self._reported:
            causes = "; ".join(f"{count} because {cause}" for cause, count in counts.items())
            say(f"Rows that did not reach the run: {causes}.")
        self._reported = counts
        return counts.total()


class Sender:
    """Runs jobs in order on one background thread, which starts with the first."""

    def __init__(self, lost_rows: LostRows) -> None:
        self.lost_rows = lost_rows
        #: Whether the last ``flush`` gave up.
        self.is_stuck = False
        #: Each job with the number of rows that it writes. The first is being done.
        self._jobs: collections.deque[tuple[Callable[[], None], int]] = collections.deque()
        lock = threads.new_lock()
        self._progress, self._arrival = threading.Condition(lock), threading.Condition(lock)
        self._done = self._queued_at_last_step = 0
        self._gave_up_on: dict[float, int] = {}  # for each deadline, the last job that outlasted it
        self._is_closed = False
        self._thread: Future[object] | None = None

    @property
    def waiting_rows(self) -> int:
        with self._progress:
            return sum(rows for _, rows in self._jobs)

    def put(self, work: Callable[[], None], rows: int = 1, is_quick: bool = False) -> None:
        """Queue a job. A quick one lingers until the next comes, since to wake the thread costs more than the job."""
        with self._progress:
            has_room = self._wait(self._done + len(self._jobs) - LIMIT + 1, timeouts.unresponsive)
            if has_room and not self._is_closed:
                self._jobs.append((work, rows))
                if not is_quick or len(self._jobs) > 1:
                    self._arrival.notify()
                if self._thread is None or self._thread.done():
                    self._thread = threads.run_in_thread("send rows", self._work)
                return
        cause = "they came as the run was ending" if has_room else "wandb has stopped taking rows"
        self.lost_rows.add(cause, rows)

    def keep_pace(self) -> None:
        """Wait for the rows of the step before last, so that few are here for a SIGKILL to cost.

        Call it once a step.
        """
        with self._progress:
            target, self._queued_at_last_step = self._queued_at_last_step, self._done + len(self._jobs)
            self._wait(target, timeouts.keep_pace)

    def flush(self) -> bool:
        """Wait for all that is queued, and return whether it was done in time."""
        with self._progress:
            self.is_stuck = not self._wait(self._done + len(self._jobs), timeouts.unresponsive)
            return not self.is_stuck

    def close(self) -> None:
        with self._progress:
            rows, self._is_closed = self.waiting_rows, True
            self._jobs.clear()
            self._arrival.notify()
            self._progress.notify_all()
        self.lost_rows.add("wandb had not taken them when the run ended", rows)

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
                log.error("Could not send a row", exc_info=error)
                if not self._is_closed:  # else they have been counted
                    self.lost_rows.add(f"of a {type(error).__name__} ({error})", rows)
            del job  # it may hold a large value
            with self._progress:
                if not self._is_closed:
                    self._jobs.popleft()
                self._done += 1
                self._progress.notify_all()
