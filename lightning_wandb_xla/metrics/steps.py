"""Hears every optimizer step in the process. Unlike a hook on the model, it leaves nothing on the user's objects."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class Listener(Protocol):
    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        """May return something to call once the gradients are final."""

    def after_step(self, optimizer: Optimizer) -> None: ...


# Replaced and never changed, since other threads are reading it.
_listeners: tuple[weakref.ref[Listener], ...] = ()
_lock = threading.Lock()


def listen(listener: Listener) -> None:
    """For as long as the listener lives."""
    global _listeners
    with _lock:
        _install()
        _listeners = (*(ref for ref in _listeners if ref() not in (None, listener)), weakref.ref(listener))


def listeners() -> list[Listener]:
    return [listener for ref in _listeners if (listener := ref())]


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before)
    register_optimizer_step_post_hook(_after)


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    hooks = [hook for listener in listeners() if (hook := listener.before_step(optimizer))]
    if not hooks:
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)

    def then_hooks() -> Any:
        result = closure() if closure else None
        while hooks:  # L-BFGS calls its closure many times
            hooks.pop()()
        return result

    if closure is None:
        then_hooks()
        return None
    # Lightning's Trainer runs the backward pass inside `step`, as its closure.
    return args[:1], {**kwargs, "closure": then_hooks}  # type: ignore[return-value]


def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for listener in listeners():
        listener.after_step(optimizer)
