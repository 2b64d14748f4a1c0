"""Refuses a bad value for one of the logger's own arguments, by name, before any run exists."""

import math
import os
from collections.abc import Callable
from typing import Any


def _is_number(value: object, kind: Any = int | float) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and 0 < value < math.inf


_SWITCH = (lambda value: isinstance(value, bool) or value in (0, 1), "True or False")
#: For each argument, a test and what passes it.
_ALLOWED: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("eager", "per_core", "defer_metrics", "health"), _SWITCH),
    "stall_timeout": (
        lambda value: value is None or _is_number(value),
        "a number of seconds above 0, such as 600, or None to turn it off",
    ),
    "watch_model": (
        lambda value: value in (None, "gradients", "parameters", "all"),
        "'gradients', 'parameters', 'all' or None",
    ),
    "watch_log_freq": (lambda value: _is_number(value, int), "a count of optimizer steps, 1 or more"),
    "resume_from_checkpoint": (
        lambda value: value is None or isinstance(value, str | os.PathLike),
        "the path of a checkpoint or of its folder, or None",
    ),
}


def check(**arguments: object) -> None:
    for name, value in arguments.items():
        is_allowed, cure = _ALLOWED[name]
        if not is_allowed(value):
            raise ValueError(f"{name} cannot be {value!r}. Give {cure}.")
