"""Holds the calls of loggers that take only plain numbers, until those have been read.

Guaranteed: a core's calls are made in order, and by that core; they wait only for tensors that are computed, so any
core may make them early without the others. Not guaranteed: that they are made if the process is killed.
"""

import collections
import os
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from lightning_wandb_xla.metrics.numbers import Numbers
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import xla

#: With more calls than this waiting, the core reads their numbers itself.
_MOST_WAITING = 200


class Call(NamedTuple):
    make: Callable[[dict[str, Any]], None]
    numbers: Numbers
    #: The recorders that the call gives a row to, through a subclass of our logger.
    recorders: Collection[object]


class Relay:
    """Queues one core's calls to other loggers until their values are read."""

    def __init__(self) -> None:
        self._calls: collections.deque[Call] = collections.deque()
        self._lock = threading.RLock()
        self._caller: int | None = None
        self._awaits_sync = False

    def is_waiting(self) -> bool:
        """Whether a new call would overtake others. One that a relayed call makes, such as to ``super()``, does not."""
        return bool(self._calls) and self._caller != threading.get_ident()

    def owes(self, recorder: object) -> int:
        return sum(recorder in call.recorders for call in list(self._calls))

    def add(self, call: Call) -> None:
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
os.register_at_fork(after_in_child=_relays.clear)


def of_this_core() -> Relay:
    return _relays[cores.thread_ordinal()]


def owed_to(recorder: object) -> int:
    """How many rows this process's cores still have for it."""
    return sum(relay.owes(recorder) for relay in list(_relays.values())) if _relays else 0
