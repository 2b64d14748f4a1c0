"""Background work in an exit handler, where Python 3.12.0 to 3.12.2 start no thread."""

import queue
import sys
import threading
from collections.abc import Callable

_spares: list[tuple[threading.Thread, queue.SimpleQueue[Callable[[], None]]]] = []


def try_to_start(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def reserve(count: int) -> None:
    """On those releases, have ``count`` threads ready to take one task each."""
    if (3, 12) <= sys.version_info < (3, 12, 3):
        _spares[:] = [spare for spare in _spares if spare[0].is_alive()]  # none survives a fork
        for _ in range(count - len(_spares)):
            inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
            thread = threading.Thread(target=lambda inbox: inbox.get()(), args=(inbox,), daemon=True)
            if try_to_start(thread):
                _spares.append((thread, inbox))


def start(work: Callable[[], None]) -> threading.Event:
    """The event is set when ``work`` has ended."""
    done = threading.Event()

    def task() -> None:
        try:
            work()
        finally:
            done.set()

    if not try_to_start(threading.Thread(target=task, name="lightning-wandb-xla-finish", daemon=True)):
        if _spares and _spares[-1][0].is_alive():
            _spares.pop()[1].put(task)
        else:
            task()
    return done
