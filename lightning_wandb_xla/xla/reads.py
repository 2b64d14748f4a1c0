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
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from torch import Tensor

from lightning_wandb_xla.client.rows import STEP_KEY, Row, Values
from lightning_wandb_xla.client.sender import NOT_COMPUTED
from lightning_wandb_xla.rank import SINGLE_RANK, current_rank, thread_key
from lightning_wandb_xla.session.stand_in import by_value
from lightning_wandb_xla.session.values import Recorder, Sink, make_plain
from lightning_wandb_xla.util import nested, patch, threads, xla
from lightning_wandb_xla.util.timeouts import timeouts
from lightning_wandb_xla.xla import api, lone_keys
from lightning_wandb_xla.xla.snapshot import Snapshot

#: A value is read once this many syncs have followed it. Lightning makes up to three in a step.
LAG = 3
#: The most snapshots that wait for one sync.
MOST_HELD = 100
#: With more calls of other loggers than this waiting, the rank reads their values itself.
_MOST_CALLS = 200
_NO_TENSORS = Snapshot([])
#: In force while some rank may hold a snapshot.
patches = patch.Patches()


def is_only_rank() -> bool:
    return (current_rank() or SINGLE_RANK).world_size == 1


def can_wait(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor that can be read later. Under SPMD a large one may be sharded, and all hosts read that."""
    return api.is_on_xla(value) and (value.numel() == 1 or not xla.is_spmd())


class _Slot(int):
    """Stands for the tensor that has this index in a snapshot."""


class LazyRow:
    """A copy of a dict, whose XLA tensors are read later and in one transfer."""

    def __init__(self, data: Values, on_every_rank: bool = True) -> None:
        tensors: list[Tensor] = []
        self._keys: list[str] = []  # of each of those

        def take(key: str, leaf: object) -> object:
            if not can_wait(leaf):
                return by_value(leaf)
            tensors.append(leaf)
            self._keys.append(key)
            return _Slot(len(tensors) - 1)

        self._data = {key: nested.map_leaves(value, functools.partial(take, key)) for key, value in data.items()}
        self.snapshot = Snapshot(tensors, on_every_rank)
        self.pending_keys = [self._keys[index] for index in self.snapshot.pending]

    def get(self) -> Values:
        """Return the values on the host, with a number for each scalar tensor. It is empty if their step has failed.

        A key is left out if its tensor was gone before it could be computed. If the values have yet to be read, it
        waits for the device, and if they are pending, every rank has to call it.
        """
        if self.snapshot.is_unread:
            of_this_rank().read_now(self.snapshot)
        tensors = self.snapshot.values
        if tensors is None:
            return {}

        def fill(leaf: object) -> object:
            if isinstance(leaf, _Slot):
                leaf = tensors[leaf]
            return leaf.item() if isinstance(leaf, Tensor) and leaf.numel() == 1 else leaf

        gone = {key for key, tensor in zip(self._keys, tensors, strict=True) if tensor is None}
        return {key: nested.map_leaves(value, fill) for key, value in self._data.items() if key not in gone}


class _Entry(NamedTuple):
    snapshot: Snapshot
    callback: Callable[[], object] | None
    owner: object
    rows: int
    #: How many syncs had ended when it was logged.
    syncs: int


class _Call(NamedTuple):
    """A call of a logger that takes only plain numbers."""

    row: LazyRow
    make: Callable[[Values], object]
    #: Whether that logger is a subclass of ours, so that the call becomes a row of a run.
    is_for_subclass: bool


class DeferredReads:
    """What one rank has logged, to any logger. Every rank holds the snapshots, and reads those that have a callback."""

    def __init__(self) -> None:
        self._entries: collections.deque[_Entry] = collections.deque()
        self._pending: list[Snapshot] = []
        self._pending_keys: set[object] = set()
        self._in_sync: list[Snapshot] = []
        self._borrowing: list[Snapshot] = []
        self._syncs = 0
        self._progress_at = 0.0
        self._thread: int | None = None
        self._is_only_rank = self._has_idle_reader = self._is_calling = False
        #: What a background thread has taken from the device, which gives an error only to the first that waits.
        self._errors: list[RuntimeError] = []
        self._calls: collections.deque[_Call] = collections.deque()
        self._overrides: dict[tuple[type, str], patch.Override] = {}
        self._sending = threads.new_lock()
        self._calling = threads.new_lock()
        #: Keeps the background thread from waiting for the device while the rank starts a graph.
        self._device_lock = threads.new_lock()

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
            if snapshot.pending and snapshot.on_every_rank:
                keys = {(owner, key) for key in keys}
                # A key that comes a second time shows a loop that does not sync, whose graph would grow with each turn.
                if len(self.pending_on_every_rank()) >= MOST_HELD or keys & self._pending_keys:
                    self._compute_pending()
                self._pending_keys |= keys
            holder = self._pending if snapshot.pending else self._borrowing
            holder.append(snapshot)
            self._add(entry)
            # In eager mode no sync may come, and a background thread would take the device's errors.
            if api.is_eager() or len(self._borrowing) >= MOST_HELD:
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
        return [snapshot for snapshot in self._pending if snapshot.on_every_rank]

    def rows_of(self, owner: object) -> int:
        return sum(entry.rows for entry in list(self._entries) if entry.owner is owner)

    # In the rank's own thread

    @contextlib.contextmanager
    def around_sync(self, tensors: Sequence[Tensor] | None) -> Iterator[None]:
        """Read what is due, and keep the rest safe across a sync of these ``tensors``, or of all if None."""
        with self._on_device():
            for snapshot in self._readable(logged_by=self._syncs - LAG):
                self._read(snapshot)
            if tensors is not None and not all(one.is_among(tensors) for one in self.pending_on_every_rank()):
                self._compute_pending()  # this sync may reuse a buffer that they need
            self.copy_out_of_user_buffers()
            try:
                for snapshot in filter(_can_run, self._pending):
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
        self._sort_pending()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._device_lock:
            self.raise_error()
            if self._in_sync:
                self._take_back_from_sync()
            yield

    def compute_the_rest(self) -> None:
        """Compute and read all that is left. Every rank has to call it as it leaves."""
        with self._on_device():
            self._compute_pending()
            for snapshot in self._pending:
                snapshot.drop_pending()
            self._sort_pending()
            self.copy_out_of_user_buffers()
            self.flush()

    def read_now(self, snapshot: Snapshot) -> None:
        """Wait for one snapshot's values. If it is pending, every rank has to call this."""
        with self._on_device():
            if snapshot.pending:
                self._compute_pending()
            self._read(snapshot)
        self._send_ready()

    def _compute_pending(self) -> None:
        """Start the pending values' graphs. They are those that the stock logger's reads would run."""
        for snapshot in self.pending_on_every_rank():
            _run(snapshot, snapshot.compute)
        self._sort_pending()

    def _sort_pending(self) -> None:
        self._borrowing += [snapshot for snapshot in self._pending if not snapshot.pending]
        self._pending = [snapshot for snapshot in self._pending if snapshot.pending]
        if not self.pending_on_every_rank():
            self._pending_keys.clear()

    def copy_out_of_user_buffers(self) -> None:
        """Keep no computed value that depends on the script's buffers."""
        for snapshot in self._borrowing:
            _run(snapshot, snapshot.stop_borrowing)
        self._borrowing = []

    def _read(self, snapshot: Snapshot) -> None:
        if snapshot.is_unread:
            _run(snapshot, snapshot.read)

    def _unread(self, logged_by: int) -> list[Snapshot]:
        """Return the snapshots that have a callback, of those logged before that many syncs had ended."""
        due = itertools.takewhile(lambda entry: entry.syncs <= logged_by, list(self._entries))
        return [entry.snapshot for entry in due if entry.snapshot.is_unread]

    def _readable(self, logged_by: int) -> list[Snapshot]:
        return [snapshot for snapshot in self._unread(logged_by) if snapshot.may_be_read_alone()]

    # In any thread

    def flush(self) -> None:
        """Read all that needs no sync. In another thread than the rank's, it waits until a deadline."""
        for snapshot in self._readable(self._syncs):
            if threading.get_ident() == self._thread:
                self.raise_error()
                self._read(snapshot)
            elif not self._read_within_deadline(snapshot):
                break
        self._send_ready()

    def drain_or_drop(self) -> None:
        """Read what can be read within a deadline, and give up on the rest. After an error the device may hang."""
        self._take_back_from_sync()
        for snapshot in self._unread(self._syncs):
            if not self._read_within_deadline(snapshot):
                break
        for snapshot in self._unread(self._syncs) + self._pending + self._borrowing:
            snapshot.release()
        self._sort_pending()
        self._borrowing = []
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
                    for snapshot in itertools.takewhile(Snapshot.is_filled, self._unread(self._syncs)):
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

    # Other loggers. Their calls are made in order and by the rank itself, which needs no other rank for that.

    def call_later(self, data: Values, make: Callable[[Values], object], is_for_subclass: bool) -> None:
        """Call ``make`` with the data once that has been read, after the calls that are waiting."""
        row = LazyRow(data)
        self.hold(row.snapshot, "loggers", row.pending_keys, lambda: None)
        self._calls.append(_Call(row, make, is_for_subclass))
        self.make_calls(wait=len(self._calls) > _MOST_CALLS)

    def has_waiting_calls(self) -> bool:
        """Whether a new call would overtake others. One from within a waiting call, as to ``super()``, does not."""
        return bool(self._calls) and not self._is_calling

    def calls_for_subclasses(self) -> int:
        return sum(call.is_for_subclass for call in list(self._calls))

    def make_calls(self, wait: bool = True) -> None:
        """Make all waiting calls, or without ``wait``, those whose values have been read."""
        with self._calling:
            if self._is_calling:
                return
            try:
                self._is_calling = True
                while self._calls and (wait or not self._calls[0].row.snapshot.is_unread):
                    call = self._calls.popleft()
                    values = call.row.get()
                    if not call.row.snapshot.is_lost:
                        call.make(values)
            finally:
                self._is_calling = False

    def wrap_method(self, owner: type, name: str, replacement: Callable[..., object]) -> None:
        """Patch the class of another logger, until ``remove_patches``."""
        with patch.lock:
            if (owner, name) not in self._overrides:
                wrapper = patch.wrapped(getattr(owner, name), replacement)
                self._overrides[owner, name] = patch.Override(owner, name, wrapper)

    def remove_patches(self) -> None:
        """Call it once nothing is held. The next snapshot brings them back."""
        patches.release(self)
        while self._overrides:
            self._overrides.popitem()[1].undo()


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


_by_rank: dict[int, DeferredReads] = {}
#: The threads that read for a rank. torch calls ``raise_error`` in them too, so no argument could tell it.
_readers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def _forget_parents_reads() -> None:
    threads.never_freed.append(_by_rank.copy())
    _by_rank.clear()


threads.in_forked_child(_forget_parents_reads)


def of_this_rank() -> DeferredReads:
    key = thread_key()
    return _by_rank.get(key) or _by_rank.setdefault(key, DeferredReads())


def raise_error() -> None:
    """Raise the error that a background thread has taken from the calling rank's device, if there is one."""
    of_this_rank().raise_error()


# Each call of torch-xla that may reuse a buffer

_REUSES = "A sync reuses the buffer of a tensor that was changed in place, so a logged value must be copied first."


@patches.wrap("torch_xla", ":_XLAC._xla_step_marker", why=_REUSES)
def _sync(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    with of_this_rank().around_sync(None):
        original(*args, **kwargs)
    of_this_rank().make_calls(wait=False)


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


class DeferringRecorder(Recorder):
    """Queues one session's rows on XLA, and reads their tensors a few syncs later."""

    def record(self, row: Row, sink: Sink | None, on_every_rank: bool = True) -> None:
        if of_this_rank().calls_for_subclasses():  # they were logged earlier
            of_this_rank().make_calls()
        super().record(row, sink, on_every_rank)

    def record_tensors(self, row: Row, sink: Sink | None, on_every_rank: bool) -> None:
        """Do the same to each XLA tensor on every rank, whether or not it has a ``sink``."""
        late = {key: value for key, value in row.data.items() if self.session.options.defer and _has_xla_tensor(value)}
        row.data.update(dict.fromkeys(late))  # they keep their places, and the row keeps no tensor alive
        for key in list(row.data):
            make_plain(row.data, key, sink)
        lazy = LazyRow(late, on_every_rank or is_only_rank())
        late_keys = list(late)

        def send() -> None:
            values = lazy.get()
            if type(values.get(STEP_KEY)) is float:  # `step` was logged as a metric
                values[STEP_KEY] = int(values[STEP_KEY])
            row.data.update(values)
            for key in late_keys:
                if key in values:
                    make_plain(row.data, key, sink)
                else:
                    del row.data[key]
                    self.session.warnings.warn_once(
                        key,
                        f"{key!r} is left out: it was gone or had changed before its step ran. Log `.item()` of it, on"
                        " every core.",
                    )
            if row.on_read is not None:
                row.on_read(row.data)
            if sink is not None:
                sink.add(row)

        if on_every_rank:
            lone_keys.note(self.session, lazy.pending_keys)
        work = None if sink is None and row.on_read is None else send
        self.when_read(lazy.snapshot, lazy.pending_keys, work, rows=sink is not None)

    def when_read(
        self,
        snapshot: Snapshot,
        keys: Iterable[object],
        work: Callable[[], None] | None,
        rows: int,
        is_quick: bool = False,
    ) -> None:
        """Do ``work`` on the sender's thread once the snapshot has been read. Without any, the rank only holds it.

        ``keys`` name its pending values, and ``rows`` are lost if it cannot be read.
        """

        def send() -> None:
            if snapshot.is_lost:
                self.session.lost_rows.add(NOT_COMPUTED, rows)
            else:
                self.session.sender.put(work, rows, is_quick)  # type: ignore[arg-type]

        of_this_rank().hold(snapshot, self, keys, work and send, rows)

    def after_rows(self, work: Callable[[], None], rows: int = 0, is_quick: bool = False) -> None:
        self.when_read(_NO_TENSORS, (), work, rows, is_quick)

    def read_media(self, key: str, value: object, is_wanted: bool) -> object:
        """Read it in one transfer, since wandb builds media at once. Every rank reads a pending tensor."""
        raise_error()
        tensors = list(filter(api.is_on_xla, nested.leaves(value)))
        if any(map(api.is_pending, tensors)):
            lone_keys.note(self.session, [key])
        elif not tensors or not (is_wanted or xla.is_spmd()):
            return value
        on_host = iter(api.read(list(map(Tensor.detach, tensors))))
        return nested.map_leaves(value, lambda leaf: next(on_host) if api.is_on_xla(leaf) else leaf)

    def flush(self, of_every_rank: bool) -> None:
        for reads in list(_by_rank.values()):
            if of_every_rank or reads is of_this_rank():
                reads.flush()

    def has_pending(self) -> bool:
        return bool(of_this_rank().pending_on_every_rank())

    def drain(self, has_failed: bool) -> None:
        reads = of_this_rank()
        try:
            if not has_failed:  # the other ranks hold the same, and will compute it too
                reads.compute_the_rest()
        finally:
            with self.session.warnings.warn_on_error("read the last rows from the device"):
                reads.drain_or_drop()
            with self.session.warnings.warn_on_error("give the other loggers their last rows"):
                reads.make_calls()
            reads.remove_patches()

    def held_rows(self) -> int:
        return sum(reads.rows_of(self) + reads.calls_for_subclasses() for reads in list(_by_rank.values()))


def _has_xla_tensor(value: object) -> bool:
    try:
        return any(map(can_wait, nested.leaves(value)))
    except RecursionError:  # it contains itself, which `make_plain` refuses
        return False
