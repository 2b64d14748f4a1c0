"""Keeps a device busy with each step's graph for a set time, without using the host's CPU."""

import atexit
import functools
import os
import time

import torch
from torch import Tensor

from lightning_wandb_xla import loop
from lightning_wandb_xla.testing.emulator import host_call
from lightning_wandb_xla.util import xla

_seconds = 0.0


class Clock(loop.LoopListener):
    """Gives each step its time, on the device of the thread that it listens to.

    Lightning syncs more than once a step, so a step is a sync that follows a backward pass. On a device that has had
    none, as in inference, every sync that has something to compute is a step.
    """

    follows_loop = True
    _trains = _had_backward = False
    _steps = 0
    _busy_until = 0.0

    def __init__(self) -> None:
        #: When each step's graph was handed to the device.
        self._dispatched: dict[int, float] = {}

    def on_backward(self) -> None:
        """Add the wait to the step's graph now, and not in the sync, where the device would be idle meanwhile."""
        if not xla.is_running():  # a main process must not start it
            return
        if not self._had_backward:
            self._add_wait()
        self._trains = self._had_backward = True

    def before_sync(self) -> None:
        native = xla.native()
        if not self._trains and any(native._check_device_tensor_need_materialization(native._xla_get_default_device())):
            self._add_wait()
        self._had_backward = False

    def after_sync(self) -> None:
        self._dispatched.setdefault(self._steps, time.monotonic())

    def _add_wait(self) -> None:
        self._steps += 1
        anchor = torch.zeros(1, device="cpu").to("xla")
        # The sync computes the result because it is alive. A graph's outputs all become ready when it ends.
        self._wait = host_call.call("wait", self._sleep, self._steps, [anchor], [((1,), anchor.dtype)])

    def _sleep(self, step: int, inputs: list[Tensor]) -> list[Tensor]:
        """Sleep until the step's end. It began as its sync returned, so this call's wait for the GIL is not added."""
        now = time.monotonic()
        self._busy_until = max(self._busy_until, self._dispatched.get(step, now)) + _seconds
        time.sleep(max(self._busy_until - now, 0))
        return inputs


def set_seconds(seconds: float, devices: int) -> None:
    """Give each step from now on this time, in a process that has so many devices unless it becomes a worker."""
    global _seconds
    _seconds = seconds
    if seconds:
        _install(devices)


@functools.cache
def _install(devices: int) -> None:
    host_call.prepare(devices)
    loop.listen(Clock())  # a worker's ranks run in other threads, and each has its own
    atexit.register(_wait_at_exit, os.getpid())


def _wait_at_exit(pid: int) -> None:
    """Wait for running graphs, which could not call an interpreter that is shutting down."""
    if os.getpid() == pid and xla.is_running():
        xla.native()._xla_wait_device_ops([])
