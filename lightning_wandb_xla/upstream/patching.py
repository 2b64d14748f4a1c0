"""How a patch is applied and undone. ``patches`` lists them."""

import enum
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_wandb_xla.notices import Once

Replacement = Callable[..., Any]
_ABSENT = object()


class Scope(enum.Enum):
    """How long a patch stays."""

    RUN = "the last run ends"
    LOGGER = "the last logger is gone"
    LOOP = "no training loop is followed any more"
    WORKER = "the XLA worker exits"
    CHILD = "the child process exits"


class Override:
    """One attribute that we have set, on a module, a class or an object."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._owner, self._name, self._value = owner, name, value
        self._before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

    def undo(self) -> None:
        """If someone has put their own on top since, theirs stays."""
        if vars(self._owner).get(self._name) is self._value:
            if self._before is _ABSENT:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._before)


@dataclass(frozen=True, eq=False)
class Patch:
    """One change to another library.

    ``path`` names the target in each module, and ``reason`` what goes wrong without.
    """

    modules: tuple[str, ...]
    path: str
    scope: Scope
    reason: str

    def wrap(self, replacement: Replacement) -> None:
        """Have the target call ``replacement(original, ...)``. It costs little once it is done.

        A call with arguments that the replacement does not take, as a later release may make, is passed on.
        """
        if all((self, module) in _applied or module not in sys.modules for module in self.modules):
            return

        def make(module: str, original: Any) -> Any:
            signature = inspect.signature(replacement)

            @functools.cache
            def takes(count: int, *names: str) -> bool:
                try:
                    return bool(signature.bind(original, *range(count), **dict.fromkeys(names)))
                except TypeError:
                    return False

            def call(original: Any, *args: Any, **kwargs: Any) -> Any:
                # Once undone, a wrapper that someone still holds only passes the call on.
                is_active = _applied.get((self, module), (None,))[0] is make
                if is_active and takes(len(args), *kwargs):
                    return replacement(original, *args, **kwargs)
                return original(*args, **kwargs)

            return wrapped(original, call)

        self._apply(make, must_exist=True)

    def wrap_in_class(self, instance: object, replacement: Replacement) -> bool:
        """``wrap`` the method of this name in the object's own class. False if a call would not go through that."""
        cls, name = type(instance), self.path.rpartition(".")[2]
        if name in getattr(instance, "__dict__", ()) or not inspect.isfunction(inspect.getattr_static(cls, name, None)):
            return False
        with _lock:
            if (self, cls) not in _applied:
                _applied[self, cls] = None, Override(cls, name, wrapped(getattr(cls, name), replacement))
        return True

    def replace(self, make: Callable[[Any], Any]) -> None:
        """Set the target to ``make(what it was, or None)``."""
        self._apply(lambda module, original: make(original), must_exist=False)

    def on(self, instance: Any, value: Any) -> Override:
        """Set the target on one object alone. The caller undoes it."""
        return Override(instance, self.path.rpartition(".")[2], value)

    def _apply(self, make: Callable[[str, Any], Any], must_exist: bool) -> None:
        """Patch each module that is imported. A name that is gone costs one warning."""
        *parents, name = self.path.split(".")
        for module in self.modules:
            if (self, module) in _applied or module not in sys.modules:
                continue
            with _lock:  # two PJRT threads arrive here together
                try:
                    owner = functools.reduce(getattr, parents, sys.modules[module])
                    original = getattr(owner, name) if must_exist else getattr(owner, name, None)
                except AttributeError:
                    _once(
                        (self, module),
                        f"This release has no {module}.{self.path}, so we cannot mend this: {self.reason}",
                    )
                    continue
                if (self, module) not in _applied:
                    _applied[self, module] = make, Override(owner, name, make(module, original))


_applied: dict[tuple[Patch, str | type], tuple[object, Override]] = {}
_lock = threading.RLock()
_once = Once()


def lock() -> Any:
    """Return the lock for a change that takes several assignments."""
    return _lock


def undo(scope: Scope, unless: Callable[[], object] = bool) -> None:
    """``unless`` is asked under the lock, so that nothing is undone that another thread has just come to need."""
    with _lock:
        if not unless():
            for key in [key for key in reversed(list(_applied)) if key[0].scope is scope]:
                if applied := _applied.pop(key, None):
                    applied[1].undo()


def wrapped(original: Any, replacement: Replacement) -> Any:
    if isinstance(original, property):
        return original.getter(wrapped(original.fget, replacement))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return wrapper


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
