"""Holds the calls of Lightning's own loggers, which take only plain numbers, until those have been read.

Guaranteed: a rank's calls are made in order and by that rank, which needs no other rank for that.
Not guaranteed: that they are made if the process is killed.
"""

import collections
from collections.abc import Callable
from typing import Any

from lightning_wandb_xla.client.rows import Values
from lightning_wandb_xla.util import patch, threads
from lightning_wandb_xla.xla.lazy_row import LazyRow

#: With more calls than this waiting, the rank reads their values itself.
_MOST_CALLS = 200


class WaitingCalls:
    """One rank's calls of other loggers, and the patches that keep direct calls from overtaking them."""

    def __init__(self, read_now: Callable[[LazyRow], None]) -> None:
        self._read_now = read_now
        self._calls: collections.deque[tuple[LazyRow, Callable[[Values], object]]] = collections.deque()
        self._overrides: dict[tuple[type, str], patch.Override] = {}
        self._calling: Any = threads.new_lock()  # its type has no `_is_owned`

    def add(self, row: LazyRow, make: Callable[[Values], object]) -> None:
        """Call ``make`` with the row's values once they have been read, after the calls that are waiting."""
        self._calls.append((row, make))
        self.make(wait=len(self._calls) > _MOST_CALLS)

    def are_waiting(self) -> bool:
        """Whether a new call would overtake others. One from within a waiting call, as to ``super()``, does not."""
        return bool(self._calls) and not self._calling._is_owned()

    def make(self, wait: bool = True) -> None:
        """Make all waiting calls, or without ``wait``, those whose values have been read."""
        if not self.are_waiting():
            return
        with self._calling:
            while self._calls and (wait or not self._calls[0][0].is_unread):
                row, make = self._calls.popleft()
                self._read_now(row)
                if not row.is_lost:
                    make(row.get())

    def wrap_method(self, owner: type, name: str, replacement: Callable[..., object]) -> None:
        """Patch the class of another logger, until ``remove_patches``."""
        with patch.lock:
            if (owner, name) not in self._overrides:
                wrapper = patch.wrapped(getattr(owner, name), replacement)
                self._overrides[owner, name] = patch.Override(owner, name, wrapper)

    def remove_patches(self) -> None:
        while self._overrides:
            self._overrides.popitem()[1].undo()
