"""Holds what each rank has logged until its tensors can be read without stalling the device.

All work on the device is done by the rank's own thread, just before a sync, which waits for the device's lock anyway.
It reads what was logged a few syncs ago, so the device has a later step to run meanwhile. If no sync follows, a
background thread reads.

Guaranteed: a value is the one at logging time; callbacks are made in order; no sync is added; ranks that log the same
run the same graphs, whichever of them reads; a device error is raised in the rank's thread.
Not guaranteed: the same graphs if only some ranks log a pending tensor. ``lone_keys`` warns of that.
"""

import collections
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_wandb_xla.rank import SINGLE_RANK, current_rank, thread_key
from lightning_wandb_xla.util import patch, threads
from lightning_wandb_xla.util.timeouts import timeouts
from lightning_wandb_xla.xla import api
from lightning_wandb_xla.xla.other_loggers import WaitingCalls
from lightning_wandb_xla.xla.snapshot import Snapshot

#: A value is read once this many syncs have followed it. Lightning makes up to three in a step.
LAG = 3
#: The most snapshots that wait for one sync.
MOST_HELD = 100
#: In force while some rank may hold a snapshot.
patches = patch.Patches()


def is_only_rank() -> bool:
    return (current_rank() or SINGLE_RANK).world_size == 1


class _Entry(NamedTuple):
    snapshot: Snapshot
    callback: Callable[[], object] | None
    owner: object
    rows: int
    #: How many syncs had ended when it was logged.
    syncs: int


class DeferredReads:
    """What one rank has logged, to any logger. Every rank holds the snapshots, and reads those that have a callback."""

    def __init__(self) -> None:
        self._entries: collections.deque[_Entry] = collections.deque()
        #: The snapshots that are pending or may borrow a buffer, each with the keys of its pending values.
        self._held: dict[Snapshot, set[tuple[object, object]]] = {}
        self._in_sync: list[Snapshot] = []
        self._syncs = 0
        self._progress_at = 0.0
        self._thread: int | None = None
        self._is_only_rank = self._has_idle_reader = False
        #: What a background thread has taken from the device, which gives an error only to the first that waits.
        self._errors: list[RuntimeError] = []
        self._sending = threads.new_lock()
        #: Keeps the background thread from waiting for the device while the rank starts a graph.
        self._device_lock = threads.new_lock()
        self.calls = WaitingCalls(self.read_now)

    # Logging

    def hold(
        self,
        snapshot: Snapshot,
        owner: object,
        keys: Iterable[object],
        callback: Callable[[], object] | None,
        rows: int = 0,
    ) -> None:
        """Keep a snapshot safe, and make the callback, in any thread, once it and all before it are read or lost.

        Every rank calls it, with a callback if it will read the snapshot. ``keys`` are the ``owner``'s names for the
        pending values, and ``rows`` counts its rows that are at stake.
        """
        entry = _Entry(snapshot, callback, owner, rows, self._syncs)
        if not snapshot.is_unread:  # it has no tensors
            return self._add(entry)
        patches.apply(self)
        self._thread = threading.get_ident()
        self._is_only_rank = is_only_rank()
        with self._on_device():
            if api.is_eager():
                snapshot.compute()
            keys = {(owner, key) for key in keys}
            if snapshot.pending and snapshot.on_every_rank:
                earlier = self.pending_on_every_rank()
                # A key that comes a second time shows a loop that does not sync, whose graph would grow with each turn.
                if len(earlier) >= MOST_HELD or any(keys & self._held[one] for one in earlier):
                    self._compute_pending()
            self._held[snapshot] = keys
            self._add(entry)
            # In eager mode no sync may come, and a background thread would take the device's errors.
            if api.is_eager() or len(self._borrowing()) >= MOST_HELD:
                self.copy_out_of_user_buffers()
                self.flush()

    def _add(self, entry: _Entry) -> None:
        if entry.callback is None:
            return
        with self._sending:
            if not self._entries:
                self._progress_at = time.monotonic()
            self._entries.append(entry)
            self._send_ready()
            if self._entries and not self._has_idle_reader:
                self._has_idle_reader = True
                threads.run_in_thread("read the logged values", self._read_when_idle)

    def _send_ready(self) -> None:
        with self._sending:
            while self._entries and not self._entries[0].snapshot.is_unread:
                self._entries.popleft().callback()  # type: ignore[misc]

    def pending_on_every_rank(self) -> list[Snapshot]:
        return [snapshot for snapshot in list(self._held) if snapshot.pending and snapshot.on_every_rank]

    def _borrowing(self) -> list[Snapshot]:
        return [snapshot for snapshot in list(self._held) if not snapshot.pending]

    def rows_of(self, owner: object) -> int:
        return sum(entry.rows for entry in list(self._entries) if entry.owner is owner)

    # In the rank's own thread

    @contextlib.contextmanager
    def around_sync(self, tensors: Sequence[Tensor] | None) -> Iterator[None]:
        """Read what is due, and keep the rest safe across a sync of these ``tensors``, or of all if None."""
        with self._on_device():
            for snapshot in self._readable(LAG):
                self._read(snapshot)
            if tensors is not None and not all(one.is_among(tensors) for one in self.pending_on_every_rank()):
                self._compute_pending()  # this sync may reuse a buffer that they need
            self.copy_out_of_user_buffers()
            try:
                for snapshot in filter(_can_run, list(self._held)):  # those that are left are pending
                    self._in_sync.append(snapshot)
                    snapshot.before_sync()
                yield
            finally:
                self._take_back_from_sync()
                self._syncs += 1
                self._progress_at = time.monotonic()
        self._send_ready()  # only now, since the device would be idle meanwhile

    def _take_back_from_sync(self) -> None:
        """Clone what the sync has computed for us. A signal handler may come here in the middle of one."""
        while self._in_sync:
            self._in_sync.pop().after_sync()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._device_lock:
            self.raise_error()
            self._take_back_from_sync()
            yield

    def compute_the_rest(self) -> None:
        """Compute and read all that is left. Every rank has to call it as it leaves."""
        with self._on_device():
            self._compute_pending()
            for snapshot in list(self._held):
                snapshot.drop_pending()
            self.copy_out_of_user_buffers()
            self.flush()

    def read_now(self, snapshot: Snapshot) -> None:
        """Wait for one snapshot's values. If it is pending, every rank has to call this."""
        if not snapshot.is_unread:
            return
        with self._on_device():
            if snapshot.pending:
                self._compute_pending()
            self._read(snapshot)
        self._send_ready()

    def _compute_pending(self) -> None:
        """Start the pending values' graphs. They are those that the stock logger's reads would run."""
        for snapshot in self.pending_on_every_rank():
            _run(snapshot, snapshot.compute)

    def copy_out_of_user_buffers(self) -> None:
        """Keep no computed value that depends on the script's buffers."""
        for snapshot in self._borrowing():
            _run(snapshot, snapshot.stop_borrowing)
            self._held.pop(snapshot, None)

    def _read(self, snapshot: Snapshot) -> None:
        if snapshot.is_unread:
            _run(snapshot, snapshot.read)

    def _unread(self, lag: int = 0) -> list[Snapshot]:
        """Return the snapshots that have a callback, of those that at least ``lag`` syncs have followed."""
        entries = list(self._entries)
        return [one.snapshot for one in entries if one.snapshot.is_unread and one.syncs + lag <= self._syncs]

    def _readable(self, lag: int = 0) -> list[Snapshot]:
        return [snapshot for snapshot in self._unread(lag) if snapshot.may_be_read_alone()]

    # In any thread

    def flush(self) -> None:
        """Read all that needs no sync. In another thread than the rank's, it waits until a deadline."""
        for snapshot in self._readable():
            if threading.get_ident() == self._thread:
                self.raise_error()
                self._read(snapshot)
            elif not self._read_within_deadline(snapshot):
                break
        self._send_ready()

    def drain_or_drop(self) -> None:
        """Read what can be read within a deadline, and give up on the rest. After an error the device may hang."""
        self._take_back_from_sync()
        for snapshot in self._unread():
            if not self._read_within_deadline(snapshot):
                break
        for snapshot in [*self._unread(), *self._held]:
            snapshot.release()
        self._held.clear()
        self._send_ready()

    def _read_within_deadline(self, snapshot: Snapshot) -> bool:
        return threads.wait(threads.start_task(lambda: self._read_for_rank(snapshot)), timeouts.unresponsive)

    def raise_error(self) -> None:
        """Raise what a background thread has taken from the device, unless the caller is such a thread."""
        if self._errors and threading.current_thread() not in _readers:
            raise self._errors.pop()

    # In the background

    def _read_when_idle(self) -> None:
        while True:
            time.sleep(timeouts.tick)
            with self._sending:
                if not self._entries:
                    self._has_idle_reader = False
                    return
            if time.monotonic() > self._progress_at + timeouts.idle_read and self._device_lock.acquire(blocking=False):
                try:
                    # Until one is filled, the device may yet have an error, which the rank should be the one to get.
                    for snapshot in itertools.takewhile(Snapshot.is_filled, self._unread()):
                        self._read_for_rank(snapshot)
                finally:
                    self._progress_at = time.monotonic()
                    self._device_lock.release()
                self._send_ready()

    def _read_for_rank(self, snapshot: Snapshot) -> None:
        """Read in a thread of our own, and keep the device's errors for the rank's."""
        _readers.add(threading.current_thread())
        if snapshot.may_be_read_alone() or self._is_only_rank:
            with self._keeping_error():
                snapshot.wait_for_dispatch()
            with self._keeping_error():
                if snapshot.pending:
                    _run(snapshot, snapshot.compute)
                self._read(snapshot)

    @contextlib.contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._errors.append(error.with_traceback(None))
            api.before_each_read(raise_error)


def _can_run(snapshot: Snapshot) -> bool:
    """Whether the snapshot's graph has its inputs. Raises the device's error, after which it has not."""
    if not snapshot.has_all_inputs():
        snapshot.release()
    return not snapshot.is_lost


def _run(snapshot: Snapshot, work: Callable[[], None]) -> None:
    if _can_run(snapshot):
        try:
            work()
        except RuntimeError:
            snapshot.release()  # or each later sync would raise it again
            raise


by_rank: dict[int, DeferredReads] = {}
#: The threads that read for a rank. torch calls ``raise_error`` in them too, so no argument could tell it.
_readers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@threads.in_forked_child
def _forget_parents_reads() -> None:
    threads.never_freed.append(by_rank.copy())
    by_rank.clear()


def of_this_rank() -> DeferredReads:
    key = thread_key()
    return by_rank.get(key) or by_rank.setdefault(key, DeferredReads())


def raise_error() -> None:
    """Raise the error that a background thread has taken from the calling rank's device, if there is one."""
    of_this_rank().raise_error()


# Each call of torch-xla that may reuse a buffer

_REUSES = "A sync reuses the buffer of a tensor that was changed in place, so a logged value must be copied first."


@patches.wrap("torch_xla", ":_XLAC._xla_step_marker", why=_REUSES)
def _sync(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    with of_this_rank().around_sync(None):
        original(*args, **kwargs)
    of_this_rank().calls.make(wait=False)


@patches.wrap("torch_xla", ":_XLAC._xla_sync_multi", why=_REUSES)
def _sync_some(original: Callable[..., None], tensors: Sequence[Tensor], *args: object, **kwargs: object) -> None:
    if not kwargs.get("sync_xla_data", True):  # it reuses no buffer, and our own graphs come this way
        raise_error()
        return original(tensors, *args, **kwargs)
    with of_this_rank().around_sync(tensors):
        original(tensors, *args, **kwargs)


@patches.wrap("torch_xla", ":_XLAC._run_cached_graph", why="A compiled step may reuse buffers too, and needs no sync.")
@patches.wrap("torch_xla", ":_XLAC._clear_pending_irs", why="Compiling a step discards every value that is pending.")
def _compiled_step(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with of_this_rank().around_sync(()):
        return original(*args, **kwargs)
