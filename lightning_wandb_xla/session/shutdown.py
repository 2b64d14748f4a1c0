"""SIGTERM and Ctrl-C.

Python runs a signal's handler only in the main thread, between two bytecodes, and a rank whose peer has gone waits in
native code for good. So a thread of ours does the work. Python tells it of each signal at once, through the socket
that ``signal.set_wakeup_fd`` names. Our handler only waits for that thread, and then does what the earlier one would.

Guaranteed: we never turn a graceful stop into a kill; a SIGTERM that would have killed the process without us still
does, but does not cut short a run's end that keeps to its deadline. Not guaranteed: anything for a logger that only
other threads use, since Python lets only the main thread set this up.
"""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from types import FrameType

from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.log import process_warnings
from lightning_wandb_xla.util.patch import Patches
from lightning_wandb_xla.util.timeouts import timeouts

#: The exit code of a process that SIGTERM has ended.
TERMINATED = 128 + signal.SIGTERM
#: No signal has this number. It stands for a notice of preemption that is never fatal.
_NOTICE = 0
_patches = Patches()


class _Handler:
    def __init__(self) -> None:
        self.earlier = signal.getsignal(signal.SIGTERM)

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        is_fatal = _is_fatal() and signal.getsignal(signum) is self
        if _listener:
            _listener.send(signum)  # it has not heard if an event loop has taken the descriptor
            if is_fatal and _uninterrupted:
                return
            wait_until_handled()
        if is_fatal:
            _die()
        if callable(self.earlier):
            self.earlier(signum, frame)


class _Listener:
    """The thread. A signal stays in its socket until the work is done, which is how others know to wait."""

    def __init__(self, on_sigterm: Callable[[bool], None]) -> None:
        self._on_sigterm = on_sigterm
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(True)  # whatever default timeout the script has set
        self._writer.setblocking(False)
        _patches.apply(self)
        threads.run_in_thread("listen for SIGTERM", self._listen)

    def send(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._writer.send(bytes([number]))

    def is_idle(self) -> bool:
        try:
            return not multiprocessing.connection.wait([self._reader], 0)
        except ValueError:  # it has been closed
            return True

    def set_descriptor(self, is_listening: bool) -> None:
        own = self._writer.fileno()
        earlier = signal.set_wakeup_fd(own if is_listening else -1, warn_on_full_buffer=False)
        if earlier not in (-1, own):  # an event loop needs its own
            signal.set_wakeup_fd(earlier)

    def close(self) -> None:
        self.set_descriptor(is_listening=False)
        self._writer.close()
        _patches.release(self)

    def _listen(self) -> None:
        with self._reader:
            for numbers in iter(lambda: self._reader.recv(256, socket.MSG_PEEK), b""):
                is_fatal = signal.SIGTERM in numbers and _is_fatal()
                if is_fatal:
                    threads.poll(lambda: not _uninterrupted, timeouts.sigterm_finish)
                if signal.SIGTERM in numbers or _NOTICE in numbers:
                    with process_warnings.warn_on_error("handle SIGTERM"):
                        self._on_sigterm(is_fatal)
                if is_fatal:
                    _die()
                self._reader.recv(len(numbers))


_listener: _Listener | None = None
#: Whether the main thread is in a block that a fatal SIGTERM waits for.
_uninterrupted = False
#: Whether ``uninstall`` was called within that block, where it would have let a waiting SIGTERM be forgotten.
_is_unwanted = False


def _is_fatal() -> bool:
    """Whether SIGTERM would kill this process without us. The kernel spares process 1.

    Lightning and others call the handler that they have replaced, but would not have taken the default action.
    """
    handler = signal.getsignal(signal.SIGTERM)
    return isinstance(handler, _Handler) and handler.earlier == signal.SIG_DFL and os.getpid() != 1


@_patches.wrap(
    "_signal",
    ":signal",
    why="A handler that puts ours back would make its own SIGTERM look fatal, if our thread had yet to see that.",
)
def _set_handler(original: Callable[..., object], signum: int, handler: object) -> object:
    wait_until_handled()
    return original(signum, handler)


def _die() -> None:
    ctypes.CDLL(None).signal(signal.SIGTERM, None)  # the default action, which Python lets only the main thread restore
    os.kill(os.getpid(), signal.SIGTERM)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def install(on_sigterm: Callable[[bool], None]) -> None:
    """Have our thread call ``on_sigterm(is_fatal)`` for each SIGTERM. If it is fatal, the process dies after that."""
    global _listener, _is_unwanted
    _is_unwanted = False
    handler = signal.getsignal(signal.SIGTERM)  # None: set by C code, which we could not call
    if _in_main_thread() and handler not in (None, signal.SIG_IGN):
        _listener = _listener or _Listener(on_sigterm)
        _listener.set_descriptor(is_listening=True)
        if not isinstance(handler, _Handler):
            signal.signal(signal.SIGTERM, _Handler())


def uninstall() -> None:
    global _listener, _is_unwanted
    _is_unwanted = True
    if not _in_main_thread() or _uninterrupted:
        return
    if _listener:
        _listener.close()
        _listener = None
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _Handler):
        signal.signal(signal.SIGTERM, handler.earlier)


def wait_until_handled() -> None:
    """Wait for the work on any SIGTERM that has come so far. It takes no lock, so a signal handler may call it."""
    listener = _listener
    if listener is None or (_uninterrupted and _is_fatal()):
        return
    seconds = timeouts.sigterm_flush + 1
    if _is_fatal():
        seconds += timeouts.sigterm_workers + 3 * timeouts.sigterm_finish
    try:
        threads.poll(listener.is_idle, seconds)
    except BaseException:
        # Other handlers raise in here, such as torch's when a DataLoader worker dies. If we are dying, no one cares.
        if not _is_fatal():
            raise
        wait_until_handled()


def note_preemption() -> None:
    """Act as on a SIGTERM that is not fatal. A signal handler may call it."""
    if _listener:
        _listener.send(_NOTICE)
        wait_until_handled()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Have a fatal SIGTERM wait for this block, in which the main thread ends a run."""
    global _uninterrupted
    if not _in_main_thread() or _uninterrupted:
        yield
        return
    wait_until_handled()
    try:
        _uninterrupted = True
        yield
    finally:
        _uninterrupted = False
        wait_until_handled()
        if _is_unwanted:
            uninstall()


# Workers


def stop_workers(workers: Sequence[BaseProcess]) -> None:
    for worker in workers:
        worker.terminate()
    threads.poll(lambda: not any(worker.is_alive() for worker in workers), timeouts.sigterm_workers)
    for worker in workers:
        worker.kill()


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
            threads.run_in_thread("stop the workers", lambda: stop_workers(workers))
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        # Also after Lightning has set it to "ignore", which in a main process it never undoes.
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Fork(threading.local):
    """Blocks SIGTERM during a fork, since the child would tell our thread of its own, and then forget it.

    To change the mask runs other signals' handlers, which may raise. So the flag is set first and cleared last.
    """

    _is_held = False

    def hold(self) -> None:
        if _listener and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
            self._is_held = True
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release(self) -> None:
        if self._is_held:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            self._is_held = False

    def start_child(self) -> None:
        global _uninterrupted
        _uninterrupted = False
        uninstall()
        if self._is_held and callable(signal.getsignal(signal.SIGTERM)):
            # Drop one that has come meanwhile, as Python does: the script's handler would find the child half set up.
            signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, signal.SIG_IGN))
        self.release()


_fork = _Fork()
os.register_at_fork(before=_fork.hold, after_in_parent=_fork.release, after_in_child=_fork.start_child)
