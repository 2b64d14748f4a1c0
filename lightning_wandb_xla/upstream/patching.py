"""The one way in which we replace an upstream function."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from lightning_wandb_xla.notices import warn

_tried: dict[tuple[str, str], bool] = {}
_lock = threading.RLock()


def patch(module: str, path: str, replacement: Callable[..., Any], without: str) -> bool:
    """Make ``module.path`` call ``replacement(original, ...)``, once, and say whether it does.

    A module that is not imported is left alone. A name that is gone costs one warning, which ends in ``without``.
    """
    known = _tried.get((module, path))
    if known is not None or module not in sys.modules:
        return bool(known)
    with _lock:  # two PJRT threads arrive here together
        if (module, path) not in _tried:
            *parents, name = path.split(".")
            try:
                owner = functools.reduce(getattr, parents, sys.modules[module])
                setattr(owner, name, wrapped(getattr(owner, name), replacement))
                _tried[module, path] = True
            except AttributeError:
                warn(f"This release has no {module}.{path}, so {without}. See the compatibility table in the docs.")
                _tried[module, path] = False
        return _tried[module, path]


def wrapped(original: Any, replacement: Callable[..., Any]) -> Any:
    if isinstance(original, property):
        return original.getter(wrapped(original.fget, replacement))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return wrapper
