"""Notes which cores are running, and what has ended them. ``outcome`` draws the conclusion."""

import os
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from lightning_wandb_xla import notices
from lightning_wandb_xla.job import credentials, notes, outcome
from lightning_wandb_xla.job.folder import SharedFolder, is_alive
from lightning_wandb_xla.job.outcome import Cause, Outcome
from lightning_wandb_xla.upstream import places

#: Exceptions that stop training on purpose: Lightning's Tuner raises the first, and an Optuna trial the second.
_CLEAN_STOPS = {"_TunerExitException", "TrialPruned"}


class _Noted(NamedTuple):
    #: By ``time.monotonic``, which the processes of a host share.
    at: float
    #: The cores whose process had died by then.
    dead: list[int]
    pid: int
    cause: Cause


def is_failure(error: BaseException | None) -> bool:
    if error is None or _CLEAN_STOPS.intersection(kind.__name__ for kind in type(error).__mro__):
        return False
    return type(error) is not SystemExit or error.code not in (0, None)


def arrive(folder: SharedFolder, ordinal: int) -> None:
    if (earlier := folder.read(notes.FAILURE.of(ordinal))) and _Noted(*earlier).pid != os.getpid():  # another launch's
        folder.remove(notes.FAILURE.of(ordinal))
    folder.post(notes.RUNNING.of(ordinal), os.getpid())


def depart(folder: SharedFolder, ordinal: int) -> None:
    folder.remove(notes.RUNNING.of(ordinal))


# Errors as text


def summary(error: BaseException) -> str:
    text = _formatted(traceback.format_exception_only, error).strip().partition(":")[2]
    return f"{type(error).__name__}:{text}"[:500]


def name_of(ordinal: int | None) -> str:
    return "the launcher" if ordinal is None else f"core {ordinal}"


def cause_of(ordinal: int | None, error: BaseException) -> Cause:
    text = summary(error)
    place = places.own_place(places.stack_of_lines(traceback.walk_tb(error.__traceback__))[::-1])
    line = f"{name_of(ordinal)}: {text}" + (f" (at {place})" if place else "")
    return Cause(outcome.kind_of(error, text), line, traceback_of(error))


def traceback_of(error: BaseException) -> str:
    return _formatted(traceback.format_exception, error)


def announce(ordinal: int, error: BaseException) -> None:
    """Print a core's error now. The launcher would wait for the other cores, which on a TPU never return."""
    notices.write(f"Core {ordinal} failed:\n{traceback_of(error)}")


def _formatted(format: Callable[[BaseException], list[str]], error: BaseException) -> str:
    try:
        return credentials.hide_in_output("".join(format(error)))
    except Exception:  # the exception's own methods may raise
        return f"{type(error).__name__}: it cannot be printed\n"


# Notes


def post(folder: SharedFolder, ordinal: int | None, cause: Cause) -> None:
    """Note a core's first error. What follows it, such as its ``SystemExit``, does not name the cause."""
    if ordinal is None:
        _post(folder, notes.FAILURE.of("launcher"), cause)
    elif not folder.read(notes.FAILURE.of(ordinal)):
        _post(folder, notes.FAILURE.of(ordinal), cause)


def post_sigterm(folder: SharedFolder, cause: Cause) -> None:
    """Note what this process's first SIGTERM means."""
    if not folder.read(note := notes.FAILURE.of("sigterm", os.getpid())):
        _post(folder, note, cause)


def _post(folder: SharedFolder, note: str, cause: Cause) -> None:
    dead = list(_cores(folder, alive=False))  # before the time is taken, so that one which died of SIGTERM is earlier
    folder.post(note, _Noted(time.monotonic(), dead, os.getpid(), cause))


def _cores(folder: SharedFolder, alive: bool) -> dict[int, int]:
    """Return the process of each core that is alive, or of each that has died."""
    pids = {
        int(name.removeprefix(notes.RUNNING.each)): pid for name, pid in folder.read_all(notes.RUNNING.each).items()
    }
    return {ordinal: pid for ordinal, pid in pids.items() if is_alive(pid) == alive}


def running(folder: SharedFolder) -> list[int]:
    return list(_cores(folder, alive=True))


def run_only_elsewhere(folder: SharedFolder) -> bool:
    """Whether cores are running, and none of them in this process."""
    pids = _cores(folder, alive=True).values()
    return bool(pids) and os.getpid() not in pids


def on_this_host(folder: SharedFolder) -> list[Cause]:
    """Return what has been noted here, and the deaths, in their order."""
    dead, causes = list(_cores(folder, alive=False)), []  # before the notes are read, which a process leaves first

    def deaths(ordinals: list[int]) -> list[Cause]:
        return [Cause(outcome.DEATH, f"core {ordinal}: its process died") for ordinal in ordinals]

    for noted in sorted(_Noted(*note) for note in folder.read_all(notes.FAILURE.each).values()):
        causes += [*deaths(noted.dead), Cause(*noted.cause)]
    return causes + deaths(dead)


def judge(folder: SharedFolder, is_settled: bool = True) -> Outcome:
    own = on_this_host(folder)
    told = [Cause(*cause) for cause in max(folder.read_all(notes.TOLD.each).values(), key=len, default=[])]
    return outcome.of(told, own, bool(own or told) and folder.has(notes.OTHER_HOSTS), is_settled)


def found(folder: SharedFolder) -> list[Cause]:
    return judge(folder).failures


def has_ended_early(folder: SharedFolder) -> bool:
    """Whether some core has failed or been preempted, so that no one should wait for it."""
    judged = judge(folder)
    return bool(judged.failures) or judged.is_cut_short


def clear(folder: SharedFolder) -> None:
    dead = map(notes.RUNNING.of, _cores(folder, alive=False))
    folder.remove(*folder.read_all(notes.FAILURE.each), *folder.read_all(notes.TOLD.each), *dead)
