"""WAY: logs a row, and then waits in native code, where Python runs no signal handler."""

import asyncio
import ctypes
import multiprocessing
import signal
import socket
import sys
import time

import common

from lightning_wandb_xla import XlaSafeWandbLogger


def wait_in_native_code():
    """As for a GPU whose peer has gone. A thread that locks a mutex twice waits for ever, and no signal wakes it."""
    mutex, lock = ctypes.create_string_buffer(64), ctypes.CDLL(None).pthread_mutex_lock
    lock(mutex)
    common.note("waiting")
    lock(mutex)


def plain():
    XlaSafeWandbLogger().log_metrics({"tag": 0.0}, 0)
    wait_in_native_code()


def with_a_handler():
    signal.signal(signal.SIGTERM, lambda *_: common.note("handler"))
    plain()


def after_a_failure():
    class Failing(common.Regression):
        def on_train_batch_end(self, *args):
            raise ValueError("boom")

    try:
        common.trainer(XlaSafeWandbLogger()).fit(Failing())
    except ValueError:
        wait_in_native_code()


def in_a_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(plain)
        common.wait_for("go")


def beside_an_event_loop():
    async def main():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, heard.set)
        XlaSafeWandbLogger().log_metrics({"tag": 0.0}, 0)
        signal.raise_signal(signal.SIGUSR2)
        await asyncio.wait_for(heard.wait(), 60)
        common.note("waiting")
        time.sleep(200)

    asyncio.run(main())


def with_a_default_timeout():
    socket.setdefaulttimeout(0.5)
    XlaSafeWandbLogger().log_metrics({"tag": 0.0}, 0)
    time.sleep(1)
    wait_in_native_code()


def after_an_event_loop():
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, print)

    logger = XlaSafeWandbLogger()
    asyncio.run(main())
    common.trainer(logger, max_steps=1).fit(common.Regression())
    wait_in_native_code()


def with_a_handler_that_puts_ours_back():
    logger = XlaSafeWandbLogger()
    ours = signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, ours))
    sys.setswitchinterval(60)  # so that the handler has run before our thread can
    ctypes.PyDLL(None)["raise"](int(signal.SIGTERM))
    logger.log_metrics({"tag": 0.0}, 0)


def after_a_childs_sigterm():
    logger = XlaSafeWandbLogger()
    child = multiprocessing.get_context("fork").Process(target=in_the_child)
    child.start()
    child.join()
    logger.log_metrics({"tag": 0.0}, 0)


def in_the_child():
    signal.signal(signal.SIGTERM, lambda *_: common.note("handler"))
    signal.raise_signal(signal.SIGTERM)


globals()[sys.argv[1]]()
