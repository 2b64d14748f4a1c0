"""A SIGTERM at a moment when Python would never get round to its handler. The default action has no such moments."""

import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time

import common
import psutil

from lightning_wandb_xla import XlaSafeWandbLogger

fork = multiprocessing.get_context("fork")


def signal_beside_the_wait():
    """A signal that comes between a wake-up and the next try for the lock does not end the wait. Nor does this one."""
    while not (wants_the_next_task() and psutil.Process().status() == psutil.STATUS_SLEEPING):
        time.sleep(0.01)
    common.note("signalled")
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)


def wants_the_next_task():
    frame, names = sys._current_frames()[threading.main_thread().ident], []
    while frame:
        frame, names = frame.f_back, [*names, frame.f_code.co_name]
    return "get worker" in " ".join(names)


def trial():
    XlaSafeWandbLogger().log_metrics({"tag": 0.0}, 0)
    multiprocessing.current_process()._args[0]._rlock.acquire()  # as Pool.terminate does, for good
    threading.Thread(target=signal_beside_the_wait, daemon=True).start()


def in_a_pools_lock():
    with fork.Pool(1) as pool:
        (worker,) = multiprocessing.active_children()
        pool.apply(trial)
        report(worker)
        pool._inqueue._rlock.release()


def fork_a_child_that_gets_sigterm(seconds):
    XlaSafeWandbLogger().log_metrics({"tag": 0.0}, 0)
    # C's hook runs before Python sets up the child. No Python code may run in it, or the handler would too.
    libc = ctypes.PyDLL(None)
    hook = ctypes.PYFUNCTYPE(None)(functools.partial(libc["raise"], int(signal.SIGTERM)))
    libc["__register_atfork"](None, None, hook, None)
    (child := fork.Process(target=time.sleep, args=[seconds])).start()
    report(child)
    common.note("parent", blocked=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])))


def in_a_fork():
    fork_a_child_that_gets_sigterm(200)


def in_an_interrupted_fork():
    def interrupted(how, signals, original=signal.pthread_sigmask):
        earlier = original(how, signals)  # which also runs the handlers of signals that have come meanwhile
        if how == signal.SIG_BLOCK and signal.SIGTERM in signals:
            common.note("interrupted")
            raise KeyboardInterrupt
        return earlier

    signal.pthread_sigmask = interrupted
    in_a_fork()


def in_a_fork_with_a_handler():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(3))
    fork_a_child_that_gets_sigterm(0)


def report(child):
    end = time.monotonic() + 30
    while child.exitcode is None and time.monotonic() < end:
        time.sleep(0.01)
    common.note("child", code=child.exitcode)
    child.kill()


globals()[sys.argv[1]]()
