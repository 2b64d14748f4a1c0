"""What we tell the user. Nothing here raises, since a message must never end training."""

import sys
import warnings


class LoggingWarning(UserWarning):
    """Something was not logged, or not in the way that the user asked for."""


def say(message: str) -> None:
    sys.stderr.write(f"lightning_wandb_xla: {message}\n")
    sys.stderr.flush()


def warn(message: str) -> None:
    try:
        warnings.warn(f"lightning_wandb_xla: {message}", LoggingWarning, stacklevel=3)
    except LoggingWarning:  # warnings are errors in this process
        say(message)


class Once:
    """Warns once for each cause."""

    def __init__(self) -> None:
        self._said: dict[object, object] = {}

    def __call__(self, cause: object, message: str) -> None:
        mine = object()
        if self._said.setdefault(cause, mine) is mine:
            warn(message)
