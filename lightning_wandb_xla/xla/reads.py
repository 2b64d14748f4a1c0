"""Holds what one core has logged until its tensors can be read without stalling the device.

All work on the device is done by the core's own thread, just before a sync, which waits for the device's lock anyway.
It reads what was logged a few syncs ago, so the device has a later step to run meanwhile. If no sync follows, a
background thread reads.

Guaranteed: a value is the one at logging time; entries are sent in order; no sync is added; cores that log the same run
the same graphs, whichever of them reads; a device error is raised in the core's thread.
Not guaranteed: the same graphs if only some cores log a pending tensor. ``pending_keys`` warns of that.
"""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_wandb_xla import deadline
from lightning_wandb_xla.metrics.snapshot import Snapshot
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.run import sender
from lightning_wandb_xla.run.losses import NOT_COMPUTED, Losses
from lightning_wandb_xla.upstream import python, xla_syncs, xla_tensors

#: A value is read once this many syncs have followed it. Lightning makes up to three in a step.
LAG = 3
#: The seconds without a sync after which the background thread reads.
IDLE = 2.0
#: The most snapshots that wait for one sync.
MOST_HELD = 100
_TICK = 0.25


class Entry(NamedTuple):
    """Something to send once its snapshot, if it has one, and all earlier entries have been read."""

    send: Callable[[], None]
    snapshot: Snapshot | None
    #: Counts its rows if they are lost.
    losses: Losses | None = None
    rows: int = 0

    def is_ready(self) -> bool:
        return self.snapshot is None or not self.snapshot.is_unread


class Backlog:
    """One core's entries, of all its loggers. Only a core that reads has entries, but each holds the snapshots."""

    def __init__(self) -> None:
        self._entries: collections.deque[tuple[Entry, int]] = collections.deque()  # with the count of syncs before it
        self._pending: list[Snapshot] = []
        self._pending_keys: set[object] = set()
        self._pending_count = 0  # of those that every core holds
        self._in_sync: list[Snapshot] = []
        self._borrowing: list[Snapshot] = []
        self._syncs, self._progress_at = 0, 0.0
        self._thread: int | None = None
        self._is_only_core = self._has_reader = False
        #: What the background thread has taken from the device, which gives an error only to the first that waits.
        self._errors: list[RuntimeError] = []
        self._sending = threading.RLock()
        #: Keeps the background thread from waiting for the device while the core starts a graph.
        self._syncing = threading.RLock()

    # Logging

    def hold(self, snapshot: Snapshot, keys: frozenset[object], entry: Entry | None) -> None:
        """Keep a snapshot safe.

        Every core calls it, with an entry if it will read it. ``keys`` name the pending values.
        """
        if not snapshot.is_unread:  # it has no tensors
            return None if entry is None else self.add(entry)
        xla_syncs.around_sync(_around_sync, raise_error)
        self._thread, self._is_only_core = threading.get_ident(), cores.is_only_core()
        is_eager = xla_tensors.is_eager()
        with self._on_device():
            if is_eager:
                snapshot.compute()
            if snapshot.pending and snapshot.on_every_core:
                # A key that comes a second time shows a loop that does not sync, whose graph would grow with each turn.
                if self._pending_count >= MOST_HELD or not keys.isdisjoint(self._pending_keys):
                    self._compute_pending()
                self._pending_keys |= keys
                self._pending_count += 1
            (self._pending if snapshot.pending else self._borrowing).append(snapshot)
            if entry is not None:
                self.add(entry)
            # In eager mode no sync may come, and a background thread would take the device's errors.
            if is_eager or len(self._borrowing) >= MOST_HELD:
                self._settle()

    def add(self, entry: Entry) -> None:
        with self._sending:
            if not self._entries:
                self._progress_at = time.monotonic()
            self._entries.append((entry, self._syncs))
            self._send_ready()
            if self._entries and not self._has_reader:
                self._has_reader = True
                deadline.start(self._read_when_idle)

    def _send_ready(self) -> None:
        with self._sending:
            while self._entries and self._entries[0][0].is_ready():
                entry, _ = self._entries.popleft()
                if entry.snapshot is None or not entry.snapshot.is_lost:
                    entry.send()
                elif entry.losses is not None:
                    entry.losses.add(NOT_COMPUTED, entry.rows)

    def has_pending(self) -> bool:
        return self._pending_count > 0

    def rows(self, of: Losses) -> int:
        return sum(entry.rows for entry, _ in list(self._entries) if entry.losses is of)

    # In the core's own thread

    @contextlib.contextmanager
    def around_sync(self, tensors: Sequence[Tensor] | None) -> Iterator[None]:
        """Read what is due, and keep the rest safe across a sync of these ``tensors``, or of all if None."""
        with self._on_device():
            for snapshot in self._unread(logged_by=self._syncs - LAG):
                self._read(snapshot)
            if tensors is not None and not all(one.is_among(tensors) for one in self._pending if one.on_every_core):
                self._compute_pending()  # this sync may reuse a buffer that they need
            self._stop_borrowing()
            try:
                for snapshot in filter(self._can_run, self._pending):
                    self._in_sync.append(snapshot)
                    snapshot.before_sync()
                yield
            finally:
                self._take_back_from_sync()
                self._syncs, self._progress_at = self._syncs + 1, time.monotonic()
        self._send_ready()  # only now, since the device would be idle meanwhile

    def _take_back_from_sync(self) -> None:
        """Clone what the sync has computed for us. A signal handler may come here in the middle of one."""
        while self._in_sync:
            self._in_sync.pop().after_sync()
        self._sort_pending()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._syncing:
            self.raise_error()
            if self._in_sync:
                self._take_back_from_sync()
            yield

    def _settle(self) -> None:
        """Read all that needs no sync, and keep nothing that depends on the script's buffers."""
        self._stop_borrowing()
        self.flush()

    def compute_the_rest(self) -> None:
        """Compute and send all that is left. Every core has to call it as it leaves."""
        with self._on_device():
            self._compute_pending()
            for snapshot in self._pending:
                snapshot.drop_pending()
            self._sort_pending()
            self._settle()

    def read_now(self, snapshot: Snapshot) -> None:
        """Wait for one snapshot's values. If it is pending, every core has to call this."""
        with self._on_device():
            if snapshot.pending:
                self._compute_pending()
            self._read(snapshot)
        self._send_ready()

    def _compute_pending(self) -> None:
        """Start the pending values' graphs. They are those that the stock logger's reads would run."""
        for snapshot in self._pending:
            if snapshot.on_every_core:
                self._run(snapshot, snapshot.compute)
        self._sort_pending()

    def _sort_pending(self) -> None:
        self._borrowing += [snapshot for snapshot in self._pending if not snapshot.pending]
        self._pending = [snapshot for snapshot in self._pending if snapshot.pending]
        self._pending_count = sum(snapshot.on_every_core for snapshot in self._pending)
        if not self._pending_count:
            self._pending_keys.clear()

    def _stop_borrowing(self) -> None:
        for snapshot in self._borrowing:
            self._run(snapshot, snapshot.stop_borrowing)
        self._borrowing = []

    def _can_run(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot's graph has its inputs. Raises the device's error, after which it has not."""
        if not snapshot.has_all_inputs():
            snapshot.release()
        return not snapshot.is_lost

    def _run(self, snapshot: Snapshot, work: Callable[[], None]) -> None:
        if self._can_run(snapshot):
            try:
                work()
            except RuntimeError:
                snapshot.release()  # or each later sync would raise it again
                raise

    def _read(self, snapshot: Snapshot) -> None:
        if snapshot.is_unread:
            self._run(snapshot, snapshot.read)

    def _unread(self, logged_by: int) -> list[Snapshot]:
        """Return the snapshots that one core may read alone, of those logged before that many syncs had ended."""
        due = itertools.takewhile(lambda item: item[1] <= logged_by, list(self._entries))
        snapshots = [entry.snapshot for entry, _ in due if entry.snapshot is not None]
        return [snapshot for snapshot in snapshots if snapshot.is_unread and snapshot.may_be_read_alone()]

    # In any thread

    def flush(self) -> None:
        """Send all that can be read without a sync. In another thread than the core's, it waits until a deadline."""
        for snapshot in self._unread(logged_by=self._syncs):
            if threading.get_ident() == self._thread:
                self.raise_error()
                self._read(snapshot)
            elif not self._read_within_deadline(snapshot):
                break
        self._send_ready()

    def abandon(self) -> None:
        """Send what can be read within a deadline, and count the rest as lost. After an error the device may hang."""
        self._take_back_from_sync()
        for entry, _ in list(self._entries):
            if entry.snapshot is not None and not self._read_within_deadline(entry.snapshot):
                break
        unread = [entry.snapshot for entry, _ in list(self._entries) if entry.snapshot is not None]
        for snapshot in (*unread, *self._pending, *self._borrowing):
            snapshot.release()
        self._sort_pending()
        self._borrowing = []
        self._send_ready()

    def _read_within_deadline(self, snapshot: Snapshot) -> bool:
        return deadline.wait(deadline.start(lambda: self._read_in_background(snapshot)), sender.DEADLINE)

    # In the background

    def _read_when_idle(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._sending:
                if not self._entries:
                    self._has_reader = False
                    return
            if time.monotonic() > self._progress_at + IDLE and self._syncing.acquire(blocking=False):
                try:
                    for entry, _ in list(self._entries):
                        # Until it is filled, the device may yet have an error, which the core should be the one to get.
                        if entry.snapshot is not None and not entry.snapshot.is_filled():
                            break
                        self._read_in_background(entry.snapshot)
                finally:
                    self._progress_at = time.monotonic()
                    self._syncing.release()
                self._send_ready()

    def _read_in_background(self, snapshot: Snapshot | None) -> None:
        if snapshot is None or not snapshot.is_unread:
            return
        if not snapshot.may_be_read_alone() and not self._is_only_core:
            return
        with self._keeping_error():
            snapshot.wait_for_dispatch()
        with self._keeping_error():
            if snapshot.pending:
                self._run(snapshot, snapshot.compute)
            self._read(snapshot)

    @contextlib.contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._errors.append(error.with_traceback(None))
            xla_syncs.before_read(raise_error)

    def raise_error(self) -> None:
        """Raise what the background thread has taken from the device, unless that is the caller."""
        if self._errors and not deadline.in_background():
            raise self._errors.pop()


_backlogs: dict[int, Backlog] = {}
python.forget_after_fork(_backlogs)


def of_this_core() -> Backlog:
    ordinal = cores.thread_ordinal()
    return _backlogs.get(ordinal) or _backlogs.setdefault(ordinal, Backlog())


def of_all_cores() -> list[Backlog]:
    """Return the backlogs of this process's cores."""
    return list(_backlogs.values())


def _around_sync(tensors: Sequence[Tensor] | None) -> contextlib.AbstractContextManager[None]:
    return of_this_core().around_sync(tensors)


def raise_error() -> None:
    of_this_core().raise_error()
