"""SIGTERM and Ctrl-C.

On SIGTERM we save what we can under a deadline, then do exactly what the earlier handler would have done. We never turn
a graceful stop into a kill. Python lets only the main thread install a handler, so a logger that is constructed inside
a PJRT thread has none.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from types import FrameType

FLUSH_DEADLINE = 5.0
WORKER_DEADLINE = 10.0
FINISH_DEADLINE = 8.0


class _OnTerm:
    def __init__(self, flush: Callable[[], None], finish: Callable[[], None]) -> None:
        self.earlier = signal.getsignal(signal.SIGTERM)
        self._flush, self._finish, self._pid = flush, finish, os.getpid()

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        # Lightning and others call the handler that they replaced, but would not have taken the default action.
        # The kernel does not take it for process 1.
        fatal = self.earlier == signal.SIG_DFL and signal.getsignal(signum) is self and os.getpid() != 1
        try:
            if os.getpid() == self._pid:
                _within(FLUSH_DEADLINE, self._flush, fatal)
                if fatal:
                    _within(WORKER_DEADLINE + 1, lambda: _stop(multiprocessing.active_children()), fatal)
                    _within(FINISH_DEADLINE + 3, self._finish, fatal)
        finally:
            if fatal:
                signal.signal(signum, signal.SIG_DFL)
                os.kill(os.getpid(), signum)
        if callable(self.earlier):
            self.earlier(signum, frame)


def _within(seconds: float, work: Callable[[], None], fatal: bool) -> None:
    """In another thread, since the signal may have interrupted this one while it held a lock that ``work`` needs."""
    done = threading.Event()

    def run() -> None:
        try:
            work()
        finally:
            done.set()

    threading.Thread(target=run, name="lightning-wandb-xla-signal", daemon=True).start()
    deadline = time.monotonic() + seconds
    while not done.is_set() and time.monotonic() < deadline:
        # Other handlers raise in here, such as torch's when a DataLoader worker dies. If we are dying, no one cares.
        with contextlib.suppress(BaseException if fatal else ()):  # type: ignore[arg-type]
            time.sleep(0.01)


def _stop(workers: Sequence[BaseProcess]) -> None:
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + WORKER_DEADLINE
    while any(worker.is_alive() for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.05)
    for worker in workers:
        worker.kill()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def install(flush: Callable[[], None], finish: Callable[[], None]) -> None:
    """``flush`` runs on every SIGTERM; ``finish`` only when the process is about to die of it."""
    current = signal.getsignal(signal.SIGTERM)  # None: set by C code, which we could not call
    if _in_main_thread() and current not in (None, signal.SIG_IGN) and not isinstance(current, _OnTerm):
        signal.signal(signal.SIGTERM, _OnTerm(flush, finish))


def uninstall() -> None:
    if _in_main_thread() and isinstance(current := signal.getsignal(signal.SIGTERM), _OnTerm):
        signal.signal(signal.SIGTERM, current.earlier)


@contextlib.contextmanager
def interrupt_stops_workers() -> Iterator[None]:
    """Ctrl-C reaches no PJRT thread, and torch-xla's launcher would wait for them to train to the end."""
    if not _in_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    others, pid = set(multiprocessing.active_children()), os.getpid()

    def interrupt(signum: int, frame: FrameType | None) -> None:
        if os.getpid() == pid:
            workers = [child for child in multiprocessing.active_children() if child not in others]
            threading.Thread(target=_stop, args=(workers,), daemon=True).start()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        # Also after Lightning has set it to "ignore", which in a launcher it never undoes.
        signal.signal(signal.SIGINT, signal.default_int_handler)
