"""Our patch to Lightning's own, temporary patch of ``DataLoader``.

While it builds a loader, Lightning wraps methods of the class and keeps the old ones in class attributes. Two PJRT
threads that do so together fail at random with "has no attribute '__old__setattr__'", or leave the class wrapped.
So the first thread in wraps it, and the last one out restores it. Taking turns would hang a hook that has a collective.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from lightning_wandb_xla.upstream import patches

_lock = threading.Lock()
_users: collections.Counter[type] = collections.Counter()
_undo: dict[type, contextlib.ExitStack] = collections.defaultdict(contextlib.ExitStack)


def share_between_threads() -> None:
    patches.LOADERS.wrap(_shared)


@contextlib.contextmanager
def _shared(original: Any, base: type, *args: Any) -> Iterator[None]:
    with _lock:
        if not _users[base]:
            _undo[base].enter_context(original(base, *args))
        _users[base] += 1
    try:
        yield
    finally:
        with _lock:
            _users[base] -= 1
            if not _users[base]:
                _undo[base].close()
