"""Reads XLA tensors once their step is done, in one transfer and off the training thread.

Guaranteed: every core keeps the same pending tensors alive across a sync, so all run the same graph; a pending tensor
is never read; a value is the one at logging time; rows stay in order. Not guaranteed: the same graph if only some cores
log a pending tensor. We cannot know that without a collective.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_wandb_xla.upstream import torch, xla

#: A loop that logs this many pending rows without a sync gets one, on every core.
MAX_HELD = 1000


class _Unread(threading.local):
    def __init__(self) -> None:
        self.readings: weakref.WeakSet[Reading] = weakref.WeakSet()


_unread = _Unread()


class Reading:
    """Some XLA tensors as they are now, to be read later from any thread."""

    def __init__(self, tensors: Sequence[Tensor], will_read: bool) -> None:
        aliases = [tensor.detach() for tensor in tensors]  # we must not keep their autograd graphs alive
        self._values = [torch.current_value(alias) for alias in aliases]
        self._pending = self._values
        self._lock = threading.RLock()
        if will_read:
            self._sources = {i: (alias, torch.change_mark(alias)) for i, alias in enumerate(aliases)}
            _unread.readings.add(self)
            xla.before_sync(_rescue_all)

    @property
    def ready(self) -> bool:
        self._pending = [value for value in self._pending if not xla.is_computed(value)]
        return not self._pending

    def read(self) -> list[Tensor]:
        self._fetch(range(len(self._values)))
        return self._values

    def rescue(self) -> None:
        """Before a sync, which reuses the old buffer of a tensor that was changed in place: read those now.

        Then let go of them, or their new values would stay alive on this core alone.
        """
        changed = [i for i, (alias, mark) in self._sources.items() if torch.change_mark(alias) != mark]
        if changed:
            with self._lock:
                self._fetch([i for i in changed if xla.holds(self._values[i]) and xla.is_computed(self._values[i])])
            for i in changed:
                del self._sources[i]

    def _fetch(self, indices: Sequence[int]) -> None:
        with self._lock:
            if indices := [i for i in indices if xla.holds(self._values[i])]:
                for i, value in zip(indices, xla.read([self._values[i] for i in indices]), strict=True):
                    self._values[i] = value


def _rescue_all() -> None:
    for reading in list(_unread.readings):
        reading.rescue()


class Glance:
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

    ready: Callable[[], bool]
    send: Callable[[], None] | None  # None on a core that only holds it
    shared: bool = True  # every core has such an entry, so all of them may sync for it


class Lane:
    """One core's entries that are waiting for a sync."""

    def __init__(self) -> None:
        self.held: collections.deque[Entry] = collections.deque()
        self._lock = threading.RLock()
        self._closure_added = False
        self._pending = 0  # the shared entries that could not be sent at once

    def add(self, entry: Entry) -> None:
        with self._lock:
            self.held.append(entry)
            self.release()
            # Not the rows that merely wait their turn: the writer may be the only core that logs those.
            self._pending += entry.shared and bool(self.held) and not entry.ready()
        if self._pending >= MAX_HELD:
            self.sync()

    def sync(self) -> None:
        if self.held and self._pending:
            xla.sync()

    def drop_pending(self) -> int:
        """Send what can be read without a sync. Returns how many rows that would have been sent could not."""
        with self._lock:
            entries, self.held = self.held, collections.deque()
        dropped = 0
        for entry in entries:
            if entry.send is not None and entry.ready():
                entry.send()
            elif entry.send is not None:
                dropped += 1
        return dropped

    def _after_sync(self) -> None:
        self._closure_added = False
        self.release()

    def release(self) -> None:
        with self._lock:
            while self.held and self.held[0].ready():
                if send := self.held.popleft().send:
                    send()
            if not self.held:
                self._pending = 0
            elif not self._closure_added:
                self._closure_added = True
                xla.after_next_sync(self._after_sync)
