"""Keeps a device busy with each step's graph for a set time, without using the host's CPU."""

import atexit
import functools
import os
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_wandb_xla.testing.emulator import host_call
from lightning_wandb_xla.util import xla
from lightning_wandb_xla.util.patch import Patches

patches = Patches()
_seconds = 0.0


class Clock:
    """Gives each of one device's steps its time.

    Lightning syncs more than once a step, so a step is a sync that follows a backward pass. On a device that has had
    none, as in inference, every sync that has something to compute is a step.
    """

    def __init__(self, device: int) -> None:
        self._device = f"xla:{device}"
        self._trains = self._had_backward = False
        self._steps = 0
        self._busy_until = 0.0
        #: For each step whose graph has yet to run, its time, and when that graph was handed to the device.
        self._seconds: dict[int, float] = {}
        self._dispatched: dict[int, float] = {}

    def on_backward(self) -> None:
        """Add the wait to the step's graph now, and not in the sync, where the device would be idle meanwhile."""
        if not self._had_backward:
            self._add_wait()
        self._trains = self._had_backward = True

    def before_sync(self) -> None:
        if not self._trains and any(xla.native()._check_device_tensor_need_materialization(self._device)):
            self._add_wait()
        self._had_backward = False

    def after_sync(self) -> None:
        if self._steps in self._seconds:
            self._dispatched.setdefault(self._steps, time.monotonic())

    def _add_wait(self) -> None:
        self._steps += 1
        self._seconds[self._steps] = _seconds
        anchor = torch.zeros(1, device="cpu").to(self._device)
        # The sync computes the result because it is alive. A graph's outputs all become ready when it ends.
        self._wait = host_call.call("wait", self._sleep, self._steps, [anchor], [((1,), anchor.dtype)])

    def _sleep(self, step: int, inputs: list[Tensor]) -> list[Tensor]:
        """Sleep until the step's end. It began as its sync returned, so this call's wait for the GIL is not added."""
        now = time.monotonic()
        self._busy_until = max(self._busy_until, self._dispatched.pop(step, now)) + self._seconds.pop(step, 0)
        time.sleep(max(self._busy_until - now, 0))
        return inputs


_clock_of = functools.cache(Clock)


def set_seconds(seconds: float, devices: int) -> None:
    """Give each step from now on this time, in a process that has so many devices unless it becomes a worker."""
    global _seconds
    _seconds = seconds
    if seconds:
        _install(devices)


@functools.cache
def _install(devices: int) -> None:
    host_call.prepare(devices)
    patches.apply()
    atexit.register(_wait_at_exit, os.getpid())


def _wait_at_exit(pid: int) -> None:
    """Wait for running graphs, which could not call an interpreter that is shutting down."""
    if os.getpid() == pid and xla.is_running():
        xla.native()._xla_wait_device_ops([])


@patches.wrap("torch", "autograd:_engine_run_backward", why="A backward pass makes a step, and has no hook.")
def _run_backward(
    original: Callable[..., object], outputs: Sequence[Tensor], *args: object, **kwargs: object
) -> object:
    for output in outputs:
        if getattr(output, "is_xla", False):
            _clock_of(output.device.index).on_backward()
    return original(outputs, *args, **kwargs)


@patches.wrap("torch_xla", ":_XLAC._xla_step_marker", why="A sync starts a step's graph, and has no hook.")
def _sync(original: Callable[..., None], device: str, *args: object, **kwargs: object) -> None:
    clock = _clock_of(host_call.device_index(device))
    clock.before_sync()
    original(device, *args, **kwargs)
    clock.after_sync()
