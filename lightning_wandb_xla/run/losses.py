"""Counts the rows that did not reach the run, and tells the user how many and why."""

import collections
import secrets
import threading

from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.notices import Once, say

KEY = "lost_rows"
NOT_COMPUTED = "their step failed, or had not run when the core stopped"
_WAITING = "wandb or the device had stopped answering"


class Losses:
    """Counts one process's lost rows, for as long as it has the run open."""

    def __init__(self, folder: SharedFolder) -> None:
        self._folder, self._once = folder, Once()
        self._counts: collections.Counter[str] = collections.Counter()
        self._reported: dict[str, int] = {}
        self._lock, self._note = threading.RLock(), notes.LOST.of(secrets.token_hex(8))

    def add(self, cause: str, rows: int = 1, warn: bool = True) -> None:
        """Count lost rows. ``cause`` follows the word "because", and its details go in brackets."""
        if rows:
            kind = cause.partition(" (")[0]
            with self._lock:
                self._counts[kind] += rows
            if warn:
                self._once(kind, f"Rows are being lost because {cause}. The run's {KEY!r} will count them.")

    def report(self, waiting: int, pending: int) -> None:
        """Say the count if it has changed. The ``waiting`` and ``pending`` rows are lost if this process ends now."""
        with self._lock:
            counts = dict(self._counts + collections.Counter({_WAITING: waiting, NOT_COMPUTED: pending}))
        if counts != self._reported:
            self._reported = counts
            self._folder.post(self._note, sum(counts.values()))
            if counts:
                causes = "; ".join(f"{count} because {cause}" for cause, count in counts.items())
                say(f"Rows that did not reach the run: {causes}.")

    def of_all_processes(self) -> int:
        """Return the sum of what the job's processes on this host have reported."""
        return sum(self._folder.read_all(notes.LOST.each).values())
