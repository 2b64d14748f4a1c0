"""Finds a pending tensor that one core logs and the others do not. That core then runs a graph of its own.

A collective could tell, but would itself hang. So each core notes the keys in the shared folder, and the writer
compares.
"""

import collections
import time
import zlib
from collections.abc import Iterable

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import xla

#: How far one core may be ahead of the others, in seconds.
LEAD = 30.0
_MOST_KEYS = 200
#: By a key's third call, a step's collective has shown that each core that logs it has made its first.
_DECIDING_CALL = 3
_DECISION_DEADLINE = 5.0
_WARNED = notes.WARNED.of("lone-key")


class PendingKeys:
    def __init__(self, folder: SharedFolder, once: Once) -> None:
        self._folder, self._once = folder, once
        self._since: dict[int, dict[str, float]] = {}
        self._calls: collections.Counter[tuple[int, str]] = collections.Counter()
        self._logged_by_all: set[tuple[int, str]] = set()

    def all_log(self, ordinal: int, keys: Iterable[object]) -> bool:
        """Whether every core is known to log these keys. For all cores of a host, it turns true at the same call."""
        name = str(zlib.crc32(ascii(sorted(map(str, keys))).encode()))
        if cores.thread_core() is None or ((ordinal, name) not in self._calls and len(self._calls) >= _MOST_KEYS):
            return False
        self._calls[ordinal, name] += 1
        if (call := self._calls[ordinal, name]) == 1:
            self._folder.post(notes.LOGS_KEYS.of(name, ordinal))
        elif call == _DECIDING_CALL:
            xla.wait_for_device()
            if self._folder.claim(notes.DECIDING.of(name)):
                loggers = self._folder.read_all(notes.LOGS_KEYS.of(name).each)
                self._folder.post(notes.DECIDED.of(name), [len(loggers) == xla.runtime().local_device_count()])
            if deadline.poll(lambda: self._folder.read(notes.DECIDED.of(name)), _DECISION_DEADLINE) == [True]:
                self._logged_by_all.add((ordinal, name))
        return (ordinal, name) in self._logged_by_all

    def note(self, ordinal: int, keys: Iterable[str]) -> None:
        since = self._since.setdefault(ordinal, {})
        new = {str(key) for key in keys} - since.keys()
        if new and len(since) < _MOST_KEYS:
            since.update(dict.fromkeys(new, time.time()))
            if cores.thread_core() and xla.runtime().local_device_count() > 1:  # else no other core shares the folder
                self._folder.post(notes.PENDING_KEYS.of(ordinal), dict(since))

    def check(self, all_have_left: bool) -> None:
        """Warn of a key that one core has had to itself for too long."""
        by_core = self._folder.read_all(notes.PENDING_KEYS.each)
        for name, since in by_core.items():
            others = [other for other in by_core.values() if other is not since]
            # Cores that each log a key of their own, such as "loss/3", hold the same tensors all the same.
            if not max(map(len, others), default=0) < len(since) < _MOST_KEYS:
                continue
            for key, first in since.items():
                is_overdue = all_have_left or time.time() > first + LEAD
                if is_overdue and all(key not in other for other in others) and self._folder.claim(_WARNED):
                    self._once(
                        _WARNED,
                        f"Only core {name.removeprefix(notes.PENDING_KEYS.each)} logged {key!r}, a tensor that had not"
                        " been computed yet. So it runs a graph that the other cores do not, which can hang a TPU. Make"
                        " the call on every core, with no rank check around it: the logger picks the core that writes.",
                    )
