"""The logger's own arguments, as opposed to those that it passes to ``wandb.init``."""

import math
import numbers
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_wandb_xla.util import frames, nested


class LoggerOptions(NamedTuple):
    """Pickles of the logger hold these fields by name, all but ``log_model``."""

    per_core: bool = False
    #: On XLA, read logged tensors later.
    defer: bool = True
    #: Plot against Lightning's step, and not against wandb's.
    axis: bool = True
    stall_timeout: float | None = None
    #: A list turns it on too, and has the places whose findings are ignored.
    health: bool | list[str] = False
    log_model: bool = False

    @property
    def needs_each_rank(self) -> bool:
        """Whether each rank's own values matter. Each host but the writer's then has a run of its own."""
        return bool(self.per_core or self.health)

    @property
    def ignored(self) -> list[str]:
        return self.health if isinstance(self.health, list) else []

    def plus(self, other: "LoggerOptions") -> "LoggerOptions":
        """Return the options for a run that two loggers share: whatever either has asked for."""
        asked = {name: value for name, value in other._asdict().items() if value != self._field_defaults[name]}
        return self._replace(**asked)


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def as_health(value: Any) -> Any:
    """Return the argument as the options hold it. A list that ignores nothing still turns ``health`` on."""
    value = nested.resolved(value)
    return (list(value) or True) if isinstance(value, list | tuple) else value


#: For each argument, a test and what passes it.
_ALLOWED: dict[str, tuple[Callable[[object], bool], str]] = {
    **dict.fromkeys(("eager", "per_core", "defer_metrics"), (lambda value: value in (0, 1), "True or False")),
    "health": (
        lambda value: value in (0, 1) or (isinstance(value, list) and all(map(frames.is_path_or_line, value))),
        "True, False, or a list of places to ignore, each PATH or PATH:LINE",
    ),
    "stall_timeout": (
        lambda value: value is None or (isinstance(value, int | float) and _is_positive(value)),
        "a number of seconds above 0, such as 600, or None to turn it off",
    ),
    "watch_model": (
        lambda value: value in (None, "gradients", "parameters", "all"),
        "'gradients', 'parameters', 'all' or None",
    ),
    "watch_log_freq": (_is_positive, "a count of optimizer steps, 1 or more"),
    "resume_from_checkpoint": (
        lambda value: value is None or isinstance(value, str | os.PathLike),
        "the path of a checkpoint or of its folder, or None",
    ),
}


def validate(**arguments: object) -> None:
    """Refuse a bad value by name, before any run exists."""
    for name, value in arguments.items():
        is_allowed, cure = _ALLOWED[name]
        if not is_allowed(value):
            raise ValueError(f"{name} cannot be {value!r}. Give {cure}.")
