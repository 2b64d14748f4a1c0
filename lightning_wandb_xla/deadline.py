"""Every wait that has a deadline: on work in another thread, or on something that another process does.

Guaranteed: work never runs in the caller, so the caller is free at its deadline, even in a signal handler. Not
guaranteed: that late work stops. Its thread is a daemon, and is left behind.
"""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")
_NAME = "lightning-wandb-xla"

_spares: list[tuple[threading.Thread, queue.SimpleQueue[Callable[[], None]]]] = []


def start(work: Callable[[], T]) -> futures.Future[T]:
    """Do ``work`` in another thread."""
    future: futures.Future[T] = futures.Future()

    def task() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=task, name=_NAME, daemon=True).start()
    except RuntimeError as error:
        try:
            _spares.pop()[1].put(task)
        except IndexError:
            future.set_exception(TimeoutError(f"no thread was free to do it ({error})"))
    return future


def wait(future: futures.Future[T], seconds: float) -> bool:
    """Wait for the work, and return whether it has ended in time."""
    return bool(futures.wait([future], seconds).done)


def poll(look: Callable[[], T], seconds: float) -> T:
    """Call ``look`` until it gives a true value or the time is up, and return its last value."""
    end = time.monotonic() + seconds
    while not (found := look()) and time.monotonic() < end:
        time.sleep(0.01)
    return found


@contextlib.contextmanager
def holding(lock: Any, seconds: float) -> Iterator[bool]:
    """Hold a lock in the block, if it can be had in time. The block is told whether it was."""
    is_held = lock.acquire(timeout=seconds)
    try:
        yield is_held
    finally:
        if is_held:
            lock.release()


def in_background() -> bool:
    """Whether the caller is one of the threads that ``start`` made."""
    return threading.current_thread().name == _NAME


def reserve(count: int) -> None:
    """Keep ``count`` threads ready on Python 3.12.0 to 3.12.2, which start no thread in an exit handler."""

    def serve(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
        while True:
            _spares.append((threading.current_thread(), inbox))
            inbox.get()()

    if (3, 12) <= sys.version_info < (3, 12, 3):
        _spares[:] = [spare for spare in _spares if spare[0].is_alive()]  # none survives a fork
        for _ in range(count - len(_spares)):
            start(lambda: serve(queue.SimpleQueue()))
