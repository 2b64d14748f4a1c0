"""Holds what each rank has logged until its tensors can be read without stalling the device.

All work on the device is done by the rank's own thread, just before a sync, which waits for the device's lock anyway.
One graph copies what was logged since the last sync. One transfer reads what was logged a few syncs ago, so the device
has a later step to run meanwhile. If no sync follows, a background thread reads the values that need no graph.

Guaranteed: a value is the one at logging time; callbacks are made in order; no sync is added; ranks that log the same
run the same graphs, whichever of them reads; a device error is raised in the rank's thread, at a sync or a read; the
background thread keeps the rank waiting only while the device's lock would.
Not guaranteed: the same graphs if only some ranks log a pending tensor. ``lone_keys`` warns of that. And if the script
reads a failed graph's tensor at the very moment when the background thread takes the error, torch-xla aborts.
"""

import collections
import contextlib
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from lightning_wandb_xla.rank import SINGLE_RANK, current_rank, thread_key
from lightning_wandb_xla.util import patch, threads
from lightning_wandb_xla.util.timeouts import timeouts
from lightning_wandb_xla.xla import api
from lightning_wandb_xla.xla.other_loggers import WaitingCalls
from lightning_wandb_xla.xla.snapshot import Copy, Snapshot, have_all_inputs, read, wait_for_dispatch

#: A value is read once this many syncs have followed it. Lightning makes up to three in a step.
LAG = 3
#: The most snapshots that wait for one sync, and the most pending values among them.
MOST_HELD, _MOST_PENDING = 1000, 10_000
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
        #: The snapshots that are pending or may borrow a buffer.
        self._held: list[Snapshot] = []
        self._pending_keys: set[tuple[object, object]] = set()
        self._in_sync: list[Snapshot] = []
        self._syncs = 0
        self._progress_at = 0.0
        self._thread: int | None = None
        self._is_only_rank = self._has_idle_reader = False
        #: What a background thread has taken from the device, which gives an error only to the first that waits.
        self._errors: list[Exception] = []
        self._sending = threads.new_lock()
        #: Keeps the rank from starting a graph while the background thread may be about to take the last one's error.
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
        if not self._held:
            patches.apply(self)
            self._thread, self._is_only_rank = threading.get_ident(), is_only_rank()
        if snapshot.pending and snapshot.on_every_rank:
            keys = {(owner, key) for key in keys}
            # A key that comes a second time shows a loop that does not sync, whose graph would grow with each turn.
            if keys & self._pending_keys or len(self._pending_keys) >= _MOST_PENDING:
                with self._on_device():
                    self._compute_pending()
            self._pending_keys |= keys
        self._held.append(snapshot)
        self._add(entry)
        # In eager mode no sync may come, and a background thread would take the device's errors.
        if api.is_eager() or len(self._held) >= MOST_HELD:
            with self._on_device():
                if api.is_eager():
                    snapshot.compute()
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
        return [snapshot for snapshot in self._held if snapshot.pending and snapshot.on_every_rank]

    def rows_of(self, owner: object) -> int:
        return sum(entry.rows for entry in list(self._entries) if entry.owner is owner)

    # In the rank's own thread

    @contextlib.contextmanager
    def around_sync(self, is_of_all: bool) -> Iterator[None]:
        """Read what is due, and keep the rest safe across a sync, of all tensors or only of some."""
        with self._device_lock:
            try:
                with self._on_device():
                    if not is_of_all:
                        self._compute_pending()  # this sync may reuse a buffer that they need
                    self.copy_out_of_user_buffers(also_read=self._readable(LAG))
            except RuntimeError:
                api.discard_pending()
                raise
            try:
                for snapshot in self._held:  # those that are left are pending
                    self._in_sync.append(snapshot)
                    snapshot.before_sync()
                yield
            finally:
                self._take_back_from_sync()
                self._pending_keys = set()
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
            for snapshot in self._held:
                snapshot.drop_pending()
            for snapshot in _with_inputs(self._held):
                if not snapshot.shares_graphs():  # its own graph may have collectives
                    snapshot.stop_borrowing()
            self.flush()

    def read_now(self, snapshot: Snapshot) -> None:
        """Wait for one snapshot's values. If it is pending, every rank has to call this."""
        if not snapshot.is_unread:
            return
        with self._on_device():
            if snapshot.pending:
                self._compute_pending()
            _read([snapshot])
        self._send_ready()

    def _compute_pending(self) -> None:
        """Start one graph for the pending values, which the stock logger's reads would have run by now."""
        self._pending_keys = set()
        snapshots = _with_inputs(self.pending_on_every_rank())
        with _released_on_error(snapshots):
            api.compute(clone for one in snapshots if one.shares_graphs() for clone in one.pending_clones())
            for snapshot in snapshots:
                snapshot.compute()

    def copy_out_of_user_buffers(self, also_read: Sequence[Snapshot] = ()) -> None:
        """Keep no computed value that depends on the script's buffers."""
        copy = Copy(self._held)  # before the wait, after which the device may be idle
        _with_inputs([*also_read, *self._held])
        if any(snapshot.is_lost for snapshot in copy.places):
            copy = Copy(self._held)
        with _released_on_error([*also_read, *self._held]):
            read(snapshot for snapshot in also_read if snapshot.is_unread)
            copy.start()
            for snapshot in self._held:
                snapshot.stop_borrowing()
        self._held = [snapshot for snapshot in self._held if snapshot.pending]

    def _unread(self, lag: int = 0) -> list[Snapshot]:
        """Return the snapshots that have a callback, of those that at least ``lag`` syncs have followed."""
        entries = list(self._entries)
        return [one.snapshot for one in entries if one.snapshot.is_unread and one.syncs + lag <= self._syncs]

    def _readable(self, lag: int = 0) -> list[Snapshot]:
        return [snapshot for snapshot in self._unread(lag) if snapshot.may_be_read_alone()]

    # In any thread

    def flush(self) -> None:
        """Read all that needs no sync. In another thread than the rank's, it waits until a deadline."""
        readable = self._readable()
        if threading.get_ident() != self._thread:
            self.read_within_deadline(readable)
        elif readable:
            with self._on_device():
                _read(readable)
        self._send_ready()

    def drain_or_drop(self) -> None:
        """Read what can be read within a deadline, and give up on the rest. After an error the device may hang."""
        self._take_back_from_sync()
        self.read_within_deadline(self._unread() if self._is_only_rank else self._readable())
        for snapshot in [*self._unread(), *self._held]:
            snapshot.release()
        self._held, self._pending_keys = [], set()
        self._send_ready()

    def read_within_deadline(self, snapshots: list[Snapshot]) -> None:
        """Read one at a time, so that a graph which never ends costs none of the rows before it."""

        def read_one(snapshot: Snapshot) -> None:
            with self._for_rank():
                wait_for_dispatch([snapshot])
            with self._for_rank():
                if snapshot.pending and have_all_inputs([snapshot]):
                    snapshot.compute()
                    wait_for_dispatch([snapshot])
                # An input may be missing only because the rank has just started a graph, so nothing is given up here.
                if not snapshot.pending and have_all_inputs([snapshot]):
                    read([snapshot])

        for snapshot in snapshots:
            if not threads.wait(threads.start_task(functools.partial(read_one, snapshot)), timeouts.unresponsive):
                return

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
            if time.monotonic() > self._progress_at + timeouts.idle_read:
                self._read_what_is_ready()
                self._progress_at = time.monotonic()
                self._send_ready()

    def _read_what_is_ready(self) -> None:
        with threads.holding(self._device_lock, 0) as is_held, self._for_rank():
            # Until one is ready, the device may yet have an error, which the rank should be the one to get.
            ready = list(itertools.takewhile(lambda snapshot: is_held and snapshot.is_ready(), self._unread()))
            wait_for_dispatch(ready)
        with self._for_rank():  # without the lock, since the transfer lasts until the values' graph has ended
            if have_all_inputs(ready):
                read(ready)

    @contextlib.contextmanager
    def _for_rank(self) -> Iterator[None]:
        """Use the device from a thread of our own, and keep its errors for the rank's."""
        _readers.add(threading.current_thread())
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if "deleted or donated" not in str(error):  # else a sync has overtaken us, and copied the value first
                self._errors.append(error.with_traceback(None))
                api.before_each_read(raise_error)


def _with_inputs(snapshots: list[Snapshot]) -> list[Snapshot]:
    """Wait for the device's lock, and give up on those that depend on a graph that has failed. Return the others."""
    wait_for_dispatch(snapshots)
    if not have_all_inputs(snapshots):
        for snapshot in snapshots:
            if not have_all_inputs([snapshot]):
                snapshot.release()
    return [snapshot for snapshot in snapshots if not snapshot.is_lost]


def _read(snapshots: list[Snapshot]) -> None:
    snapshots = _with_inputs(snapshots)
    with _released_on_error(snapshots):
        read(snapshots)


@contextlib.contextmanager
def _released_on_error(snapshots: list[Snapshot]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError):  # the second is how a compile fails
        for snapshot in snapshots:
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
    with of_this_rank().around_sync(is_of_all=True):
        original(*args, **kwargs)
    of_this_rank().calls.make(wait=False)


@patches.wrap("torch_xla", ":_XLAC._xla_sync_multi", why=_REUSES)
def _sync_some(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    if not kwargs.get("sync_xla_data", True):  # it reuses no buffer, and our own graphs come this way
        raise_error()
        return original(*args, **kwargs)
    with of_this_rank().around_sync(is_of_all=False):
        original(*args, **kwargs)


@patches.wrap("torch_xla", ":_XLAC._run_cached_graph", why="A compiled step may reuse buffers too, and needs no sync.")
@patches.wrap("torch_xla", ":_XLAC._clear_pending_irs", why="Compiling a step discards every value that is pending.")
def _compiled_step(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with of_this_rank().around_sync(is_of_all=False):
        return original(*args, **kwargs)
