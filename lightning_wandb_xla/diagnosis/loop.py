"""Tells followers what one thread's training loop does: its batches, backward passes, optimizer steps and syncs.

The patches are there only while someone follows.
"""

import importlib
import os
import sys
import threading
import time
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_wandb_xla.metrics import steps
from lightning_wandb_xla.upstream import patches, patching, xla_waits

#: By the thread that they follow. A tuple is replaced and never changed, since its thread may be reading it.
_followers: dict[int, tuple["Follower", ...]] = {}


class Follower:
    """Follows the thread that calls ``follow``, and hears each event in that thread. No method may raise."""

    thread = 0

    def follow(self) -> None:
        self.thread = threading.get_ident()
        if "torch_xla" in sys.modules:
            importlib.import_module(patches.NEXT_XLA_BATCH.modules[0])  # Lightning would, but only later
        with patching.lock():
            _followers[self.thread] = (*_followers.get(self.thread, ()), self)
            patches.NEXT_BATCH.wrap(_next_batch)
            patches.NEXT_XLA_BATCH.wrap(_next_batch)
            patches.BACKWARD.wrap(_backward)
            patches.LOOP_SYNC.wrap(_sync)
        steps.listen(self)

    def stop(self) -> None:
        steps.forget(self)
        with patching.lock():
            if others := tuple(other for other in _followers.get(self.thread, ()) if other is not self):
                _followers[self.thread] = others
            else:
                _followers.pop(self.thread, None)
            patching.undo(patching.Scope.LOOP, unless=lambda: _followers)

    def on_batch(self, loader: object, waited: float, is_exhausted: bool) -> None:
        """The loop has waited that many seconds for a batch of this iterator's, or to learn that there is none."""

    def on_backward(self) -> None:
        """A backward pass begins."""

    def before_sync(self) -> None:
        pass

    def after_sync(self) -> None:
        pass

    def before_step(self, optimizer: Optimizer) -> None:
        pass

    def after_step(self, optimizer: Optimizer) -> None:
        pass

    def wants(self, optimizer: Optimizer) -> bool:
        return threading.get_ident() == self.thread


def _of_this_thread() -> tuple[Follower, ...]:
    return _followers.get(threading.get_ident(), ())


def _next_batch(original: Any, loader: Any, *args: Any) -> Any:
    start, batch = time.monotonic(), None
    try:
        batch = original(loader, *args)
        return batch
    finally:
        for follower in _of_this_thread():  # torch-xla's loader ends with None, and torch's with an exception
            follower.on_batch(loader, time.monotonic() - start, is_exhausted=batch is None)


def _backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        for follower in _of_this_thread():
            follower.on_backward()
    return original(*args, **kwargs)


def _sync(original: Any, *args: Any, **kwargs: Any) -> Any:
    for follower in _of_this_thread():
        follower.before_sync()
    with xla_waits.timed():
        result = original(*args, **kwargs)
    for follower in _of_this_thread():
        follower.after_sync()
    return result


def _after_fork() -> None:
    for followers in list(_followers.values()):
        for follower in followers:
            steps.forget(follower)
    _followers.clear()


os.register_at_fork(after_in_child=_after_fork)
