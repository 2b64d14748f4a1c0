"""Holds the calls of loggers that take only plain numbers, until those have been read.

Guaranteed: a core's calls are made in order, and by that core; they wait only for tensors that are computed, so any
core may make them early without the others. Not guaranteed: that they are made if the process is killed.
"""

import collections
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_wandb_xla.metrics.numbers import Numbers
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import python, xla

#: With more calls than this waiting, the core reads their numbers itself.
_MOST_WAITING = 200


class WaitingCall(NamedTuple):
    make: Callable[[dict[str, Any]], None]
    numbers: Numbers
    #: Whether it goes to a subclass of our logger, and so becomes a row of a run.
    is_for_subclass: bool


class Relay:
    """Queues one core's calls to other loggers until their values are read."""

    def __init__(self) -> None:
        self._calls: collections.deque[WaitingCall] = collections.deque()
        self._lock = threading.RLock()
        self._caller: int | None = None
        self._awaits_sync = False

    def is_waiting(self) -> bool:
        """Whether a new call would overtake others. One that a relayed call makes, such as to ``super()``, does not."""
        return bool(self._calls) and self._caller != threading.get_ident()

    def rows_for_subclasses(self) -> int:
        return sum(call.is_for_subclass for call in list(self._calls))

    def add(self, call: WaitingCall) -> None:
        self._calls.append(call)
        self.deliver(wait=len(self._calls) > _MOST_WAITING)

    def deliver(self, wait: bool) -> None:
        """Make the calls whose numbers have come, or with ``wait``, all of them."""
        if not self.is_waiting():
            return
        with self._lock:
            self._caller = threading.get_ident()
            try:
                while self._calls and (wait or self._calls[0].numbers.has_arrived()):
                    call = self._calls.popleft()
                    if (row := call.numbers.get()) is not None:
                        call.make(row)
            finally:
                self._caller = None
                if self._calls and not self._awaits_sync:
                    self._awaits_sync = True
                    xla.after_next_sync(self._after_sync)

    def _after_sync(self) -> None:
        self._awaits_sync = False
        self.deliver(wait=False)


_relays: dict[int, Relay] = collections.defaultdict(Relay)
python.forget_after_fork(_relays)


def of_this_core() -> Relay:
    return _relays[cores.thread_ordinal()]


def rows_for_subclasses() -> int:
    """Return how many rows this process's cores still have for subclasses of our logger."""
    return sum(relay.rows_for_subclasses() for relay in list(_relays.values()))
