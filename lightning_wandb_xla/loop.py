"""Hears optimizer steps through torch's global hooks, which leave nothing on the user's objects.

The hooks are there only while someone listens. They change no argument of ``step``, but for wrapping its closure.
"""

import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_wandb_xla.upstream.torch import step_frames


class Listener(Protocol):
    def wants(self, optimizer: Optimizer) -> bool:
        """Whether this optimizer's steps are any of its business."""

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        """Hear that a step begins. It may return something to call once the gradients are final."""

    def after_step(self, optimizer: Optimizer) -> None: ...


class _InStep(threading.local):
    def __init__(self) -> None:
        #: For each listener, the call of ``step`` that it has been told of. One that wraps it or is inside it, such as
        #: ``super().step()``, is the same step.
        self.calls: dict[Listener, FrameType] = {}

    def within(self, frames: list[FrameType]) -> dict[Listener, FrameType]:
        """Forget the calls that have ended by an exception."""
        self.calls = {listener: frame for listener, frame in self.calls.items() if frame in frames}
        return self.calls


_listeners: tuple[Listener, ...] = ()  # replaced and never changed, since other threads are reading it
_hooks: list[Any] = []
_in_step = _InStep()
_lock = threading.RLock()


def listen(listener: Listener) -> None:
    global _listeners
    with _lock:
        if listener not in _listeners:
            _listeners = (*_listeners, listener)
        if not _hooks:  # torch.compile would trace them into a compiled step
            _hooks.append(register_optimizer_step_pre_hook(torch.compiler.disable(_before)))
            _hooks.append(register_optimizer_step_post_hook(torch.compiler.disable(_after)))


def forget(listener: Listener) -> None:
    global _listeners
    with _lock:
        _listeners = tuple(other for other in _listeners if other is not listener)
        while _hooks and not _listeners:
            _hooks.pop().remove()


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    frames = step_frames()
    calls = _in_step.within(frames)
    new = [listener for listener in _listeners if listener not in calls and listener.wants(optimizer)]
    calls.update(dict.fromkeys(new, frames[0]))
    hooks = [hook for listener in new if (hook := listener.before_step(optimizer))]
    if not hooks:
        return None
    # Lightning's Trainer runs the backward pass inside `step`, as its closure. `args` begins with the optimizer.
    position = next((i for i, argument in enumerate(args) if i and _is_closure(argument)), None)
    closure = kwargs.get("closure") if position is None else args[position]

    def then_hooks(*args: Any, **kwargs: Any) -> Any:
        result = closure(*args, **kwargs) if closure else None
        while hooks:  # L-BFGS calls its closure many times
            hooks.pop()()
        return result

    if closure is None:
        return then_hooks()
    if position is None:
        return args, {**kwargs, "closure": then_hooks}
    return (*args[:position], then_hooks, *args[position + 1 :]), kwargs


def _is_closure(argument: object) -> bool:
    return callable(argument) and not isinstance(argument, torch.nn.Module | type)


def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if calls := _in_step.calls:
        frame = step_frames()[0]
        for listener in [listener for listener, call in calls.items() if call is frame]:
            del calls[listener]
            listener.after_step(optimizer)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
