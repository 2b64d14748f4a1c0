"""SIGTERM and Ctrl-C.

On SIGTERM we save what we can under a deadline, then do exactly what the earlier handler would have done. We never turn
a graceful stop into a kill, and a SIGTERM never cuts short a shutdown that keeps to its deadline. Python lets only the
main thread install a handler, so a logger that is constructed inside a PJRT thread has none. A handler runs only once
the main thread is back from native code. An XLA worker's cores are other threads, so it ends even while one hangs.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from types import FrameType

from lightning_wandb_xla import deadline
from lightning_wandb_xla.upstream import python

FLUSH_DEADLINE = 5.0
WORKER_DEADLINE = 10.0
FINISH_DEADLINE = 8.0
#: The exit code of a process that SIGTERM has ended.
TERMINATED = 128 + signal.SIGTERM

Action = Callable[[], None]


class _Shutdown:
    """Whether the main thread is ending a run, and so must not be interrupted by the end of the process."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._depth, self._is_postponed, self._is_overdue = 0, False, False

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        counts = _in_main_thread()
        self._depth += counts
        try:
            yield
        finally:
            self._depth -= counts
            if counts and self._is_postponed and not self._depth:
                self._is_postponed = False
                os.kill(os.getpid(), signal.SIGTERM)

    def postpones(self, seconds: float | None) -> bool:
        """Whether SIGTERM has to wait. If so, it comes again when the shutdown is over, or after ``seconds``."""
        if not self._depth or self._is_overdue:
            return False
        if not self._is_postponed and seconds is not None:
            deadline.start(lambda: self._remind(seconds))
        self._is_postponed = True
        return True

    def _remind(self, seconds: float) -> None:
        if not deadline.poll(lambda: not self._is_postponed, seconds):
            self._is_overdue = True
            os.kill(os.getpid(), signal.SIGTERM)


_shutdown = _Shutdown()
protected = _shutdown.protected


class _OnTerm:
    def __init__(self, is_needed: Callable[[], object], flush: Action, finish: Action, exit: Action) -> None:
        self.earlier = signal.getsignal(signal.SIGTERM)
        self._is_needed, self._flush, self._finish, self._exit = is_needed, flush, finish, exit
        self._pid, self._is_running = os.getpid(), False

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        # Lightning and others call the handler that they replaced, but would not have taken the default action.
        # The kernel does not take it for process 1.
        fatal = self.earlier == signal.SIG_DFL and signal.getsignal(signum) is self and os.getpid() != 1
        # A pool ends its workers with SIGTERM when their work is done, which is no preemption.
        done = fatal and python.is_idle_pool_worker(frame)
        if fatal and (self._is_running or _shutdown.postpones(None if done else FINISH_DEADLINE)):
            return
        try:
            if os.getpid() == self._pid and self._is_needed() and not self._is_running:
                self._save(fatal, done)
        finally:
            if fatal:
                signal.signal(signum, signal.SIG_DFL)
                os.kill(os.getpid(), signum)
        if callable(self.earlier):
            self.earlier(signum, frame)

    def die_in_thread(self) -> None:
        """Do what the handler would, for a main thread that cannot run it. Only that one could restore the default."""
        if self._is_needed() and not self._is_running:
            self._save(fatal=True, done=False)
            os._exit(TERMINATED)

    def _save(self, fatal: bool, done: bool) -> None:
        self._is_running = True
        try:
            if done:
                return self._exit()
            _within(FLUSH_DEADLINE, self._flush, fatal)
            if fatal:
                _within(WORKER_DEADLINE + 1, lambda: _stop(multiprocessing.active_children()), fatal)
                _within(FINISH_DEADLINE + 3, self._finish, fatal)
        finally:
            self._is_running = fatal


def _within(seconds: float, work: Action, fatal: bool) -> None:
    """Do ``work`` in another thread, since the signal may have interrupted this one while it held a lock."""
    task, end = deadline.start(work), time.monotonic() + seconds
    while not task.done() and time.monotonic() < end:
        # Other handlers raise in here, such as torch's when a DataLoader worker dies. If we are dying, no one cares.
        with contextlib.suppress(BaseException if fatal else ()):  # type: ignore[arg-type]
            time.sleep(0.01)


def within_deadline(work: Action) -> None:
    """Do ``work`` for another library's signal handler."""
    _within(FLUSH_DEADLINE, work, fatal=False)


def _stop(workers: Sequence[BaseProcess]) -> None:
    for worker in workers:
        worker.terminate()
    deadline.poll(lambda: not any(worker.is_alive() for worker in workers), WORKER_DEADLINE)
    for worker in workers:
        worker.kill()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def install(is_needed: Callable[[], object], flush: Action, finish: Action, exit: Action) -> None:
    """Handle SIGTERM.

    ``flush`` runs on every SIGTERM, and ``finish`` only when the process is about to die of it. In a pool's worker that
    has no task, ``exit`` runs in their place.
    """
    current = signal.getsignal(signal.SIGTERM)  # None: set by C code, which we could not call
    if _in_main_thread() and current not in (None, signal.SIG_IGN) and not isinstance(current, _OnTerm):
        python.keep_pool_worker_awake()
        signal.signal(signal.SIGTERM, _OnTerm(is_needed, flush, finish, exit))


def uninstall() -> None:
    if _in_main_thread() and isinstance(current := signal.getsignal(signal.SIGTERM), _OnTerm):
        signal.signal(signal.SIGTERM, current.earlier)


@contextlib.contextmanager
def heard_in_native_code() -> Iterator[None]:
    """Have a SIGTERM that would have killed the process without us end it in this block too, which may never return."""
    handler = signal.getsignal(signal.SIGTERM)
    if not (_in_main_thread() and isinstance(handler, _OnTerm) and handler.earlier == signal.SIG_DFL):
        yield
        return
    reader, writer = socket.socketpair()

    def listen() -> None:
        with reader:
            while numbers := reader.recv(64):
                if signal.SIGTERM in numbers:
                    handler.die_in_thread()

    with writer:
        writer.setblocking(False)
        if (earlier := signal.set_wakeup_fd(writer.fileno())) != -1:  # an event loop needs its own
            signal.set_wakeup_fd(earlier)
        deadline.start(listen)
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)


class _Fork(threading.local):
    """Blocks SIGTERM during a fork.

    Python forgets a signal that a child catches as it is forked. So SIGTERM waits until our handler is gone. Changing
    the mask runs other signals' handlers, which may raise. So the flag is set first and cleared last.
    """

    _is_held = False

    def hold(self) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        # Not for a handler of the user's, which would run before the child is set up.
        replaces_default = isinstance(handler, _OnTerm) and handler.earlier == signal.SIG_DFL
        if replaces_default and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
            self._is_held = True
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release(self) -> None:
        if self._is_held:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            self._is_held = False

    def start_child(self) -> None:
        _shutdown.reset()
        uninstall()
        self.release()


_fork = _Fork()
os.register_at_fork(before=_fork.hold, after_in_parent=_fork.release, after_in_child=_fork.start_child)


@contextlib.contextmanager
def interrupt_stops_workers() -> Iterator[None]:
    """Make Ctrl-C stop the XLA workers. It reaches no PJRT thread, so they would train to the end."""
    if not _in_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    others, pid = set(multiprocessing.active_children()), os.getpid()

    def interrupt(signum: int, frame: FrameType | None) -> None:
        if os.getpid() == pid:
            workers = [child for child in multiprocessing.active_children() if child not in others]
            deadline.start(lambda: _stop(workers))
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        # Also after Lightning has set it to "ignore", which in a launcher it never undoes.
        signal.signal(signal.SIGINT, signal.default_int_handler)
