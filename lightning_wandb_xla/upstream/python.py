"""Private names of the standard library."""

import multiprocessing
import multiprocessing.synchronize
import multiprocessing.util
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from lightning_wandb_xla.upstream import patches

FORKS_MAY_CLASH = sys.version_info >= (3, 12)
_forking = threading.RLock()


def importing_main_again() -> bool:
    """Whether a spawned child is still importing the user's script and unpickling its task."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def in_child() -> bool:
    return multiprocessing.parent_process() is not None or importing_main_again()


def child_task() -> tuple[Any, tuple[Any, ...]]:
    """The function that this child process runs, and its arguments."""
    process = multiprocessing.current_process()
    return getattr(process, "_target", None), getattr(process, "_args", ())


def launch_number(index: int) -> int:
    """A number that the children of one launch share, and those of the parent's other launches do not."""
    target, args = child_task()
    if getattr(target, "__module__", "") == "concurrent.futures.process":
        return os.fstat(args[0]._reader.fileno()).st_ino  # the pool's task pipe
    return multiprocessing.current_process()._identity[-1] - index


def at_child_exit(function: Callable[[], None]) -> None:
    """``atexit`` for a multiprocessing child, which leaves through ``os._exit``."""
    multiprocessing.util.Finalize(None, function, exitpriority=100)


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The calling thread's frames, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def thread_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame."""
    return sys._current_frames()


def frame_of(thread: int) -> FrameType | None:
    """Return one thread's innermost frame.

    No other thread runs while we hold all their frames, which would keep its tensors alive and so change its graph.
    """
    return next(map(operator.methodcaller("get", thread), iter(sys._current_frames, None)))


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def pool_task(module: str, function: str) -> Future[Any] | None:
    """The future of the thread-pool task that is running now, if that task is ``module``'s ``function``.

    It is the only way to learn how a task ends once the task has begun.
    """
    inside = False
    for frame in stack():
        inside |= module_of(frame) == module and frame.f_code.co_name == function
        if inside and module_of(frame) == "concurrent.futures.thread" and hasattr(frame.f_locals.get("self"), "future"):
            return frame.f_locals["self"].future
    return None


def _is_pool_worker() -> bool:
    return getattr(child_task()[0], "__module__", "") == "multiprocessing.pool"


def is_idle_pool_worker(frame: FrameType | None) -> bool:
    """Whether this is a worker of a ``multiprocessing.Pool``, and ``frame`` is not inside one of its tasks."""
    if not _is_pool_worker():
        return False
    in_task = False
    for outer in stack(frame):
        if outer.f_code is child_task()[0].__code__:
            return not in_task
        in_task |= not module_of(outer).startswith(("multiprocessing", __package__))  # we wrap its wait for a task
    return True


def keep_pool_worker_awake() -> None:
    """Make a pool's idle worker wake once a second.

    Python runs a handler only between waits, and a signal that comes just before a wait does not end it.
    ``Pool.terminate`` takes the lock that idle workers wait for, keeps it, and at once sends them SIGTERM.
    """

    def enter(original: Callable[[Any], bool], lock: Any) -> bool:
        if not _is_pool_worker():
            return original(lock)
        while not lock.acquire(timeout=1):
            pass
        return True

    if _is_pool_worker() or importing_main_again():  # a spawned child does not know yet what it will be
        patches.LOCK_WAIT.wrap(enter)


def before_thread_start(hook: Callable[[threading.Thread], None]) -> None:
    """Call ``hook(new_thread)`` in the thread that starts it. Python keeps no record of a thread's parent."""

    def start(original: Any, thread: threading.Thread) -> None:
        hook(thread)
        original(thread)

    patches.THREAD_START.wrap(start)


def fork_in_turn() -> None:
    """Let one thread fork at a time. From Python 3.12, filelock raises in a fork that overlaps another."""

    def fork(original: Callable[[], int]) -> int:
        with _forking:
            return original()

    if FORKS_MAY_CLASH:
        patches.FORK.wrap(fork)


def forget_after_fork(objects: dict[Any, Any]) -> None:
    """Empty it in a forked child, but free nothing: an XLA tensor's destructor needs the parent's locks and device."""
    kept = []

    def forget() -> None:
        kept.append(dict(objects))
        objects.clear()

    os.register_at_fork(after_in_child=forget)


def is_interactive() -> bool:
    return hasattr(sys, "ps1")


def uncaught_error() -> BaseException | None:
    """Return the exception that is ending the script. A prompt would keep that of any earlier mistake."""
    return None if is_interactive() else getattr(sys, "last_value", None)
