"""What we tell the user. Nothing here raises, since a message must never end training."""

import contextlib
import sys
import warnings
from collections.abc import Iterator


class LoggingWarning(UserWarning):
    """Something was not logged, or not in the way that the user asked for."""


def write(text: str) -> None:
    with contextlib.suppress(
        OSError, ValueError, AttributeError
    ):  # the stream may be closed, absent, or on a full disk
        sys.stderr.write(text)
        sys.stderr.flush()


def say(message: str) -> None:
    write(f"lightning_wandb_xla: {message}\n")


def warn(message: str) -> None:
    try:
        warnings.warn(f"lightning_wandb_xla: {message}", LoggingWarning, stacklevel=3)
    except Exception:  # warnings are errors in this process, or cannot be shown
        say(message)


class Once:
    """Warns once for each cause."""

    def __init__(self) -> None:
        self._said: dict[object, object] = {}

    def __call__(self, cause: object, message: str) -> None:
        mine = object()
        if self._said.setdefault(cause, mine) is mine:
            warn(message)

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """For our own plumbing: an error in the block becomes a warning, and so cannot end training or hide another."""
        try:
            yield
        except Exception as error:
            self(what, f"Could not {what}: {error!r}")
