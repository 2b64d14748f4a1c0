"""The package's threads and locks, and its waits for them.

Every thread comes from ``start_task``, which logs its exception, and every lock from ``new_lock``, which a fork resets.
The threads are daemons: work that outlasts its caller's deadline is left behind, and does not stop.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

from lightning_wandb_xla.util.log import log, process_warnings

T = TypeVar("T")
_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
#: What a forked child has from its parent. To free a socket or an XLA tensor there would act on the parent's.
never_freed: list[object] = []


def new_lock() -> "threading.RLock":
    """Return a lock that is free again in a forked child. It is re-entrant, since the script's signal handlers log."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def in_forked_child(function: Callable[[], object]) -> None:
    """Call ``function`` in each child that this process forks from now on, once our locks have been reset."""
    os.register_at_fork(after_in_child=function)


def _reset_locks() -> None:
    for lock in list(_locks):
        if not lock._is_owned():  # type: ignore[attr-defined]  # the thread that forks will release its own
            lock._at_fork_reinit()  # type: ignore[attr-defined]


in_forked_child(_reset_locks)


def start_task(work: Callable[[], T]) -> futures.Future[T]:
    """Do ``work`` in a new thread, for a caller that will look at its result or its exception."""
    future: futures.Future[T] = futures.Future()

    def task() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            log.debug("A task has failed", exc_info=error)

    try:
        threading.Thread(target=task, name="lightning-wandb-xla", daemon=True).start()
    except RuntimeError as error:
        future.set_exception(TimeoutError(f"no thread was free to do it ({error})"))
    return future


def run_in_thread(what: str, work: Callable[[], object]) -> futures.Future[object]:
    """Do ``work`` in a new thread whose result no one looks at. An exception warns: "Could not <what>"."""
    return start_task(process_warnings.warn_on_error(what)(work))


def wait(task: futures.Future[T], seconds: float) -> bool:
    """Wait for the task, and return whether it has ended in time."""
    return bool(futures.wait([task], seconds).done)


def poll(look: Callable[[], T], seconds: float) -> T:
    """Call ``look`` until it gives a true value or the time is up, and return its last value."""
    end = time.monotonic() + seconds
    while True:
        found = look()
        if found or time.monotonic() >= end:
            return found
        time.sleep(0.01)


@contextlib.contextmanager
def holding(lock: "threading.RLock", seconds: float) -> Iterator[bool]:
    """Hold a lock in the block, if it can be had in time. The block is told whether it was."""
    is_held = lock.acquire(timeout=seconds)
    try:
        yield is_held
    finally:
        if is_held:
            lock.release()
