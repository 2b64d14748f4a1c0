"""Adds up the time that each thread spends in torch-xla's calls that wait for the device.

That is where a quick core waits for a slow one, so it is no part of the core's own work.
"""

import contextlib
import threading
import time
from collections.abc import Iterator


class _Total(threading.local):
    seconds = 0.0


_total = _Total()


@contextlib.contextmanager
def timed() -> Iterator[None]:
    """Count the block as a wait. One inside another counts once."""
    before, start = _total.seconds, time.monotonic()
    try:
        yield
    finally:
        _total.seconds = before + time.monotonic() - start


def seconds() -> float:
    """Return how long the calling thread has waited so far."""
    return _total.seconds
