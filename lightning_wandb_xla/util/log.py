"""What we tell the user. Nothing here raises, since a message must never end training."""

import contextlib
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator

from lightning_wandb_xla.util import frames

#: Gets the traceback of each error that we swallow. The warning is all that a script sees unless it sets up logging.
log = logging.getLogger("lightning_wandb_xla")
log.addHandler(logging.NullHandler())


class LoggingWarning(UserWarning):
    """Something was not logged, or not in the way that the user asked for."""


def write(text: str) -> None:
    # The stream may be closed, absent, or on a full disk.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def say(message: str) -> None:
    write(f"lightning_wandb_xla: {message}\n")


def warn(message: str) -> None:
    """Warn at the line that the message names, or else at the user's own. Our threads have only the script to name."""
    try:
        users = [frame[:2] for frame in frames.here() if frame.is_users]
        file, line = [*frames.PLACE.findall(message), *users, (sys.argv[0], 0)][0]
        warnings.warn_explicit(f"lightning_wandb_xla: {message}", LoggingWarning, file, int(line), __package__)
    except Exception:  # warnings are errors in this process, or cannot be shown
        say(message)


class WarningCache:
    """Warns once for each cause."""

    def __init__(self) -> None:
        self._said: dict[object, object] = {}

    def warn_once(self, cause: object, message: str) -> bool:
        """Warn unless this cause has been warned of, and return whether it is new."""
        token = object()
        is_new = self._said.setdefault(cause, token) is token  # one step, so two threads cannot both be first
        if is_new:
            warn(message)
        return is_new

    def report_error(self, what: str, error: Exception) -> None:
        """Warn "Could not <what>" once for each kind of error, and log every one with its traceback."""
        functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
        # Lightning's SIGTERM handler broadcasts. If a peer has gone, it raises in whatever code it has interrupted.
        is_new = "_sigterm_notifier_fn" not in functions and self.warn_once(
            (what, type(error)), f"Could not {what}: {error!r}"
        )
        with contextlib.suppress(Exception):  # its traceback has the script's own error, whose methods may raise
            log.log(logging.ERROR if is_new else logging.DEBUG, "Could not %s", what, exc_info=error)

    @contextlib.contextmanager
    def warn_on_error(self, what: str) -> Iterator[None]:
        """Turn an error in our own code into a warning, so that it cannot end training or hide another."""
        try:
            yield
        except Exception as error:
            self.report_error(what, error)


#: For what concerns the whole process. Each session has a cache of its own.
process_warnings = WarningCache()
