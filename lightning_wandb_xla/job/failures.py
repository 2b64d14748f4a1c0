"""Which cores are running, and which have failed."""

import os
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from lightning_wandb_xla import notices
from lightning_wandb_xla.job import credentials, notes
from lightning_wandb_xla.job.folder import SharedFolder, is_alive

#: Exceptions that stop training on purpose: Lightning's Tuner raises the first, and an Optuna trial the second.
_CLEAN_STOPS = {"_TunerExitException", "TrialPruned"}


class _Raised(NamedTuple):
    #: By ``time.monotonic``, which the processes of a host share.
    at: float
    #: The cores whose process had died by then.
    dead: list[str]
    pid: int
    line: str
    trace: str


def is_failure(error: BaseException | None) -> bool:
    if error is None or _CLEAN_STOPS.intersection(kind.__name__ for kind in type(error).__mro__):
        return False
    return type(error) is not SystemExit or error.code not in (0, None)


def arrive(folder: SharedFolder, ordinal: int) -> None:
    if (earlier := folder.read(notes.FAILURE.of(ordinal))) and _Raised(*earlier).pid != os.getpid():  # another launch's
        folder.remove(notes.FAILURE.of(ordinal))
    folder.post(notes.RUNNING.of(ordinal), os.getpid())


def depart(folder: SharedFolder, ordinal: int) -> None:
    folder.remove(notes.RUNNING.of(ordinal))


def summary(error: BaseException) -> str:
    text = _formatted(traceback.format_exception_only, error).strip().partition(":")[2]
    return f"{type(error).__name__}:{text}"[:500]


def post(folder: SharedFolder, ordinal: int | None, error: BaseException) -> None:
    """Note a core's first error. What follows it, such as its ``SystemExit``, does not name the cause."""
    name, who = ("launcher", "the launcher") if ordinal is None else (ordinal, f"core {ordinal}")
    if ordinal is None or not folder.read(notes.FAILURE.of(name)):
        at, dead = time.monotonic(), list(_cores(folder, alive=False))
        folder.post(
            notes.FAILURE.of(name), _Raised(at, dead, os.getpid(), f"{who}: {summary(error)}", traceback_of(error))
        )


def traceback_of(error: BaseException) -> str:
    return _formatted(traceback.format_exception, error)


def announce(ordinal: int, error: BaseException) -> None:
    """Print a core's error now. The launcher would wait for the other cores, which on a TPU never return."""
    notices.write(f"Core {ordinal} failed:\n{traceback_of(error)}")


def _formatted(format: Callable[[BaseException], list[str]], error: BaseException) -> str:
    try:
        return credentials.hide("".join(format(error)))
    except Exception:  # the exception's own methods may raise
        return f"{type(error).__name__}: it cannot be printed\n"


def _cores(folder: SharedFolder, alive: bool) -> dict[str, int]:
    """Return the note and the process of each core that is alive, or of each that has died."""
    return {name: pid for name, pid in folder.read_all(notes.RUNNING.each).items() if is_alive(pid) == alive}


def running(folder: SharedFolder) -> list[int]:
    return [int(name.removeprefix(notes.RUNNING.each)) for name in _cores(folder, alive=True)]


def run_only_elsewhere(folder: SharedFolder) -> bool:
    """Whether cores are running, and none of them in this process."""
    pids = _cores(folder, alive=True).values()
    return bool(pids) and os.getpid() not in pids


def any_raised(folder: SharedFolder) -> bool:
    return bool(folder.read_all(notes.FAILURE.each))


def found(folder: SharedFolder) -> list[list[str]]:
    """Return a line and a traceback for each failure. The earliest comes first: it tends to cause the others."""
    raised = sorted(_Raised(*note) for note in folder.read_all(notes.FAILURE.each).values())
    dead = {
        name: [f"core {name.removeprefix(notes.RUNNING.each)}: its process died", ""]
        for name in _cores(folder, alive=False)
    }
    first = [dead.pop(name) for name in list(dead) if raised and name in raised[0].dead]
    return [*first, *([one.line, one.trace] for one in raised), *dead.values()]


def clear(folder: SharedFolder) -> None:
    folder.remove(*folder.read_all(notes.FAILURE.each), *_cores(folder, alive=False))
