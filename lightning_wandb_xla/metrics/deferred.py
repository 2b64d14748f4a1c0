"""Reads XLA tensors once their step is done, in one transfer and off the training thread.

Guaranteed: every core keeps the same pending tensors alive across a sync, so all run the same graph; no core reads a
pending tensor unless all do; a value is the one at logging time; rows stay in order; an error on the device reaches the
core's own thread. Not guaranteed: the same graph if only some cores log a pending tensor. ``alone`` warns of that.
"""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import torch, xla

#: This many pending rows are computed even if no key comes twice.
MAX_HELD = 100

#: For each core of this process, the readings that still hold a tensor on the device.
_readings: dict[int, list[weakref.ref["Reading"]]] = collections.defaultdict(list)
os.register_at_fork(after_in_child=_readings.clear)


def this_core() -> int:
    return core.ordinal if (core := cores.thread_core()) else 0


class Reading:
    """Some XLA tensors as they are now, to be read later from any thread. Other cores than the reader only hold it."""

    def __init__(self, tensors: Sequence[Tensor], will_read: bool) -> None:
        aliases = [tensor.detach() for tensor in tensors]  # we must not keep their autograd graphs alive
        self._values = [torch.current_value(alias) for alias in aliases]
        # An alias keeps a view's base alive, and so changes the graph. That is why every core has these.
        self._sources = {i: (alias, torch.change_mark(alias)) for i, alias in enumerate(aliases)}
        self._pending = list(range(len(aliases)))
        self._will_read, self._is_handed_over = will_read, False
        self._lock = threading.RLock()
        self._of_its_core = _readings[this_core()]
        self._of_its_core.append(weakref.ref(self))
        xla.around_sync(_before_sync)

    def pending(self) -> list[int]:
        """Which of the tensors have not been computed yet."""
        self._pending = [
            i for i in self._pending if xla.holds(self._values[i]) and not xla.is_computed(self._values[i])
        ]
        return self._pending

    def is_ready(self) -> bool:
        return not self.pending()

    def is_read(self) -> bool:
        return not any(map(xla.holds, self._values))

    def hand_over(self) -> None:
        """In the core's thread, before another may read. That one would otherwise get this thread's device error."""
        self._is_handed_over = True
        if (tensor := self.unread()) is not None:
            xla.raise_device_error(tensor)

    def unread(self) -> Tensor | None:
        return next(filter(xla.holds, self._values), None) if self._is_handed_over else None

    def read(self) -> list[Tensor]:
        """The same transfer brings along the core's earlier readings, which are done on the device no later."""
        if self.is_read():
            return self._values
        readings = [reference() for reference in list(self._of_its_core)]
        earlier = [one for one in readings[: readings.index(self)] if one is not None and one.unread() is not None]
        with contextlib.ExitStack() as locks:
            parts = []
            for reading in (*earlier, self):
                locks.enter_context(reading._lock)
                on_device = [i for i, value in enumerate(reading._values) if xla.holds(value)]
                if all(map(xla.is_filled, reading.on_device(on_device))):
                    parts.append((reading, on_device))
                elif reading is self:
                    raise RuntimeError("their step failed on the device")
            _fetch(parts)
        return self._values

    def rescue(self) -> None:
        """Before a sync, which reuses the old buffer of a tensor that was changed in place: read those now.

        Then let go of them, or their new values would stay alive on this core alone.
        """
        changed = [i for i, (alias, mark) in self._sources.items() if torch.change_mark(alias) != mark]
        for i in changed:
            del self._sources[i]
        if changed and self._will_read:
            with self._lock:
                pending = self.pending()
                if computed := [i for i in changed if i not in pending and xla.holds(self._values[i])]:
                    xla.raise_device_error(self._values[computed[0]])
                    _fetch([(self, [i for i in computed if xla.is_filled(self._values[i])])])

    def on_device(self, indices: list[int]) -> list[Tensor]:
        return [self._values[i] for i in indices]

    def store(self, indices: list[int], values: Iterable[Tensor]) -> None:
        for i, value in zip(indices, values, strict=False):
            self._values[i] = value


def _fetch(parts: list[tuple[Reading, list[int]]]) -> None:
    """One transfer for all."""
    if tensors := [tensor for reading, indices in parts for tensor in reading.on_device(indices)]:
        values = iter(xla.read(tensors))
        for reading, indices in parts:
            reading.store(indices, values)


def _before_sync() -> Tensor | None:
    references, unread = _readings[this_core()], None
    for reference in list(references):
        if (reading := reference()) is None:
            references.remove(reference)
        else:
            reading.rescue()
            unread = reading.unread() if unread is None else unread
    return unread


def computed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Start the pending ones' graph, as a read would, but do not wait for it. The next sync then leaves them out."""
    values = [torch.current_value(tensor.detach()) for tensor in tensors]
    if pending := [value for value in values if not xla.is_computed(value)]:
        xla.compute(pending)
    return values


class Peek:
    """An XLA tensor to look at after the next sync. Without ``hold``, it does not change what that sync computes."""

    def __init__(self, tensor: Tensor, hold: bool) -> None:
        self._held = torch.current_value(tensor.detach()) if hold else None
        self._source, self._mark = weakref.ref(tensor), torch.change_mark(tensor)

    def computed(self) -> Tensor | None:
        """None if it has died or changed since."""
        value, source = self._held, self._source()
        if value is None and source is not None and torch.change_mark(source) == self._mark:
            value = source
        return value if value is not None and xla.is_computed(value) else None


class Entry(NamedTuple):
    """Something that must wait for its tensors, and for all that was logged before it."""

    send: Callable[[], None] | None  # None on a core that only holds it
    reading: Reading | None = None
    #: The keys of its pending values.
    keys: frozenset[object] = frozenset()
    #: For work that is done after the next sync: whether it has been.
    is_done: Callable[[], bool] | None = None
    #: Whether every core has such an entry, so that all of them may sync for it.
    is_shared: bool = True
    #: How many rows of the run are lost if it is never sent.
    rows: int = 1

    def is_ready(self) -> bool:
        return (self.reading is None or self.reading.is_ready()) and (self.is_done is None or self.is_done())


class Backlog:
    """One core's entries that are waiting for a sync."""

    def __init__(self) -> None:
        self._held: collections.deque[Entry] = collections.deque()
        self._lock = threading.RLock()
        self._closure_added = False
        # Not the rows that merely wait their turn: the writer may be the only core that logs those.
        self._pending: list[Entry] = []

    def __bool__(self) -> bool:
        return bool(self._held)

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in list(self._held) if entry.send is not None)

    def add(self, entry: Entry, is_only_core: bool = False) -> None:
        """A key that comes a second time shows a loop that does not sync, whose graph would grow with each turn."""
        with self._lock:
            is_pending = entry.is_shared and not entry.is_ready()
            if is_pending:
                self._pending = [earlier for earlier in self._pending if not earlier.is_ready()]
                if len(self._pending) >= MAX_HELD or any(entry.keys & earlier.keys for earlier in self._pending):
                    self._compute(is_only_core)
                self._pending.append(entry)
            self._held.append(entry)
            self.release()

    def _compute(self, is_only_core: bool) -> None:
        if is_only_core:
            return xla.sync()
        # A read runs no more than the stock logger's would, should the others turn out not to log these rows.
        _fetch([(entry.reading, entry.reading.pending()) for entry in self._pending if entry.reading])

    def sync(self) -> None:
        """For when every core is known to call it."""
        if any(not entry.is_ready() for entry in self._pending):
            xla.sync()
        self.release()

    def drop_pending(self) -> int:
        """Send what can be read without a sync. Returns how many rows that would have been sent could not."""
        with self._lock:
            entries, self._held, self._pending = self._held, collections.deque(), []
        dropped = 0
        for entry in (entry for entry in entries if entry.send is not None):
            try:
                if not entry.is_ready():
                    raise RuntimeError
                _send(entry)
            except RuntimeError:  # also the device's error, but the core is already leaving with one
                dropped += entry.rows
        return dropped

    def _after_sync(self) -> None:
        self._closure_added = False
        self.release()

    def release(self) -> None:
        with self._lock:
            while self._held and self._held[0].is_ready():
                _send(self._held[0])  # if the device's error comes out of this, the entry is counted later
                self._held.popleft()
            if not self._held:
                self._pending = []
            elif not self._closure_added:
                self._closure_added = True
                xla.after_next_sync(self._after_sync)


def _send(entry: Entry) -> None:
    if entry.send is not None:
        if entry.reading is not None:
            entry.reading.hand_over()
        entry.send()
