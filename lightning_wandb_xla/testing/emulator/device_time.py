"""Keeps a device busy with each step's graph for a set time, without using the host's CPU."""

import time

import torch
from torch import Tensor

from lightning_wandb_xla.testing.emulator import host_call, xla_events


class Clock:
    """Gives each of one device's steps its time.

    Lightning syncs more than once a step, so a step is a sync that follows a backward pass. On a device that has had
    none, as in inference, every sync that has something to compute is a step.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._trains = self._had_backward = False
        self._steps = 0
        self._seconds: dict[int, float] = {}
        #: When each step's graph was handed to the device, by ``time.monotonic``.
        self._dispatched: dict[int, float] = {}
        self._busy_until = 0.0
        self._wait: list[Tensor] = []

    def on_backward(self, seconds: float) -> None:
        """Add the wait to the step's graph now, and not in the sync, where the device would be idle meanwhile."""
        if not self._had_backward:
            self._add_wait(seconds)
        self._trains = self._had_backward = True

    def before_sync(self, seconds: float) -> None:
        if not self._trains and xla_events.has_pending(self._device):
            self._add_wait(seconds)
        self._had_backward = False

    def _add_wait(self, seconds: float) -> None:
        self._steps += 1
        self._seconds[self._steps] = seconds
        anchor = torch.zeros(1, device="cpu").to(f"xla:{self._device}")
        # The sync computes the result because it is alive. A graph's outputs all become ready when it ends.
        self._wait = host_call.call("wait", self._sleep, self._steps, [anchor], [((1,), anchor.dtype)])

    def after_sync(self) -> None:
        if self._steps in self._seconds:
            self._dispatched.setdefault(self._steps, time.monotonic())

    def _sleep(self, step: int, inputs: list[Tensor]) -> list[Tensor]:
        """Sleep until the step's end. It began as its sync returned, so this call's wait for the GIL is not added."""
        seconds = self._seconds.pop(step, 0)
        self._busy_until = max(self._busy_until, self._dispatched.pop(step, time.monotonic())) + seconds
        time.sleep(max(self._busy_until - time.monotonic(), 0))
        return inputs
