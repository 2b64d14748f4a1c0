"""The logger's own arguments, as opposed to those that it passes to ``wandb.init``."""

import math
import numbers
import os
from collections.abc import Callable
from typing import NamedTuple


class LoggerOptions(NamedTuple):
    """Pickles of the logger hold these fields by name, all but ``log_model``."""

    per_core: bool = False
    #: On XLA, read logged tensors later.
    defer: bool = True
    #: Plot against Lightning's step, and not against wandb's.
    axis: bool = True
    stall_timeout: float | None = None
    health: bool = False
    log_model: bool = False

    @property
    def needs_each_rank(self) -> bool:
        """Whether each rank's own values matter. Each host but the writer's then has a run of its own."""
        return self.per_core or self.health

    def plus(self, other: "LoggerOptions") -> "LoggerOptions":
        """Return the options for a run that two loggers share: whatever either has asked for."""
        asked = {name: value for name, value in other._asdict().items() if value != self._field_defaults[name]}
        return self._replace(**asked)


def _is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


#: For each argument, a test and what passes it.
_ALLOWED: dict[str, tuple[Callable[[object], bool], str]] = {
    **dict.fromkeys(("eager", "per_core", "defer_metrics", "health"), (lambda value: value in (0, 1), "True or False")),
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
