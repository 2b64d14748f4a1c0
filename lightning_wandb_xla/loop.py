"""Tells listeners what the training loop does: its optimizer steps, batches, backward passes and XLA syncs.

Steps are heard through torch's global hooks, which leave nothing on the user's objects and change no argument of
``step`` but for wrapping its closure. The rest takes patches. Both are there only while a listener needs them.
"""

import importlib
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_wandb_xla.util import frames, threads, xla
from lightning_wandb_xla.util.patch import Patches, lock

_XLA_LOADERS = "torch_xla.distributed.parallel_loader"
_UNTIMED = "No hook times the wait for a batch."


class LoopListener:
    """Each method is optional, is called in the thread that trains, and must not raise.

    With ``follows_loop``, it may also have these, and any other that a feature calls through ``tell``:

    - ``on_batch(loader, waited, is_exhausted)``: the loop has waited that many seconds for a batch of this iterator's,
      or to learn that there is none.
    - ``on_backward()``: a backward pass begins.
    - ``on_pause()``: something begins that is no part of a step, such as validation.
    - ``on_resume(step)``: training begins at this step, or goes on after a pause.
    - ``on_evaluated_batch()``: Lightning has ended a batch outside training.
    - ``before_sync()`` and ``after_sync()``: the script or its loader calls ``torch_xla.sync``.
    """

    #: Whether it hears more than optimizer steps, of the thread that called ``listen``.
    follows_loop = False
    #: Whether it goes on listening in a forked child.
    survives_fork = False

    def wants(self, optimizer: Optimizer) -> bool:
        """Whether it is to hear this step. By default it hears those of the thread that called ``listen``."""
        return _listeners.get(self) == threading.get_ident()

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        """A step begins. It may return something to call once the gradients are final."""

    def after_step(self, optimizer: Optimizer) -> None:
        """The step has ended without an exception."""


class StepTimer(LoopListener):
    """Counts optimizer steps, and measures the seconds from the end of one to the end of the next.

    With ``follows_loop`` it leaves validation out, and also counts and times the parts of a step.
    """

    #: How many steps have ended, which is also the number of the one in progress.
    step = 0
    #: Counts batches, backward passes and steps, which all ranks have in the same order.
    position = 0
    #: When the step in progress began, by ``time.monotonic``. It is not known for the first.
    began_at: float | None = None
    #: The seconds that this step has waited for batches.
    data_wait = 0.0
    #: The seconds that the last step took to come to its first backward pass, after which a rank may wait for others.
    lead_time = -1.0
    #: The steps that have been timed since ``take_step_time``, and their seconds.
    timed_steps = 0
    _seconds = _device_wait_before = 0.0
    _is_before_backward = False

    def on_progress(self) -> None:
        """The loop has moved on."""

    def on_resume(self, step: int) -> None:
        self.step, self.data_wait, self._is_before_backward = step, 0, True
        self.began_at, self._device_wait_before = time.monotonic(), xla.device_waits.seconds
        self.on_progress()

    def on_batch(self, loader: object, waited: float, is_exhausted: bool) -> None:
        self.data_wait += waited
        self.position += 1
        self.on_progress()

    def on_backward(self) -> None:
        if self.began_at and self._is_before_backward:
            device_wait = xla.device_waits.seconds - self._device_wait_before
            self.lead_time, self._is_before_backward = max(0, time.monotonic() - self.began_at - device_wait), False
        self.position += 1
        self.on_progress()

    def after_step(self, optimizer: Optimizer) -> None:
        if self.began_at:
            self._seconds += time.monotonic() - self.began_at
            self.timed_steps += 1
        self.position += 1
        StepTimer.on_resume(self, self.step + 1)

    def take_step_time(self) -> float | None:
        """Return the mean since the last call, or None if no step was timed."""
        mean = self._seconds / self.timed_steps if self.timed_steps else None
        self._seconds = self.timed_steps = 0
        return mean


#: For each listener, the thread that called ``listen``. Other threads change it, so iterate over a copy.
_listeners: dict[LoopListener, int] = {}
_hooks: list[RemovableHandle] = []
patches = Patches()


def listen(listener: LoopListener) -> None:
    with lock:
        _listeners[listener] = threading.get_ident()
        if not _hooks:  # torch.compile would trace them into a compiled step
            _hooks.append(register_optimizer_step_pre_hook(torch.compiler.disable(_before_step)))
            _hooks.append(register_optimizer_step_post_hook(torch.compiler.disable(_after_step)))
    if listener.follows_loop:
        if "torch_xla" in sys.modules:
            importlib.import_module(_XLA_LOADERS)  # Lightning would, but only later
        patches.apply(listener)


def forget(listener: LoopListener) -> None:
    with lock:
        _listeners.pop(listener, None)
        patches.release(listener)
        while _hooks and not _listeners:
            _hooks.pop().remove()


@threads.in_forked_child
def _forget_parents_listeners() -> None:
    for listener in list(_listeners):
        if not listener.survives_fork:
            forget(listener)


# Batches, backward passes and syncs


def tell(method: str, *args: object) -> bool:
    """Call a method of each listener that follows the calling thread's loop and has it. Return whether any has."""
    listeners = [
        one
        for one, thread in _listeners.copy().items()
        if thread == threading.get_ident() and one.follows_loop and hasattr(one, method)
    ]
    for listener in listeners:
        getattr(listener, method)(*args)
    return bool(listeners)


@patches.wrap("torch.utils.data.dataloader", ":_BaseDataLoaderIter.__next__", why=_UNTIMED)
@patches.wrap(_XLA_LOADERS, ":ParallelLoader.next_item", why=_UNTIMED)
def _next_batch(original: Callable[..., object], loader: object, *args: object) -> object:
    start, batch = time.monotonic(), None
    try:
        batch = original(loader, *args)
        return batch
    finally:  # torch-xla's loader ends with None, and torch's with an exception
        tell("on_batch", loader, time.monotonic() - start, batch is None)


@patches.wrap("torch.autograd", ":backward", why="Once it has begun, a slow core looks like those that wait for it.")
def _backward(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    if not torch.compiler.is_compiling():
        tell("on_backward")
    return original(*args, **kwargs)


@patches.wrap("torch_xla", ":_XLAC._xla_step_marker", why="No hook says whether a step has a sync.")
def _sync(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    tell("before_sync")
    with xla.device_waits.timed():
        original(*args, **kwargs)
    tell("after_sync")


# Optimizer steps


class _InStep(threading.local):
    #: For each listener, the call of ``step`` that it has been told of. One that wraps it or is inside it, such as
    #: ``super().step()``, is the same step. Each thread replaces this with its own.
    calls: dict[LoopListener, FrameType] = {}


_in_step = _InStep()


def _step_frames() -> list[FrameType]:
    """Return a frame for each ``optimizer.step`` that the caller is inside, innermost first."""
    return [frame for frame in frames.outwards() if frames.module_of(frame) == "torch.optim.optimizer"]


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    inside = _step_frames()
    # A call that we are no longer inside has ended by an exception.
    calls = _in_step.calls = {listener: frame for listener, frame in _in_step.calls.items() if frame in inside}
    callbacks = []
    for listener in list(_listeners):
        if listener not in calls and listener.wants(optimizer):
            calls[listener] = inside[0]
            callbacks.append(listener.before_step(optimizer))
    if not any(callbacks):
        return None
    # Lightning's Trainer runs the backward pass inside `step`, as its closure. `args` begins with the optimizer.
    closure = next(filter(_is_closure, args[1:]), kwargs.get("closure"))

    def closure_then_callbacks(*args: object, **kwargs: object) -> Any:
        result = closure(*args, **kwargs) if closure else None
        for callback in filter(None, reversed(callbacks)):
            callback()
        callbacks.clear()  # L-BFGS calls its closure many times
        return result

    if closure is None:
        return closure_then_callbacks()
    if closure is kwargs.get("closure"):
        return args, {**kwargs, "closure": closure_then_callbacks}
    return tuple(closure_then_callbacks if one is closure else one for one in args), kwargs


def _is_closure(argument: object) -> bool:
    return callable(argument) and not isinstance(argument, torch.nn.Module | type)


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for listener, frame in _in_step.calls.copy().items():
        if frame is _step_frames()[0]:
            del _in_step.calls[listener]
            listener.after_step(optimizer)
