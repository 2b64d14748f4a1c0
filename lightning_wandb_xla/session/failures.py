"""Turns exceptions into the job's causes, and shows what those add up to on the run."""

import traceback
from collections.abc import Callable
from typing import TypeGuard

from lightning_wandb_xla.client import annotate
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.job import outcome
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.session import shutdown
from lightning_wandb_xla.util import frames, log, nested, redact

#: Exceptions that stop training on purpose: Lightning's Tuner raises the first, and an Optuna trial the second.
_CLEAN_STOPS = {"_TunerExitException", "TrialPruned"}


def is_failure(error: BaseException | None) -> TypeGuard[BaseException]:
    if error is None or nested.is_a(error, *_CLEAN_STOPS):
        return False
    return type(error) is not SystemExit or error.code not in (0, None)


def name_of(rank: Rank | None) -> str:
    return "the launcher" if rank is None else f"core {rank.global_rank}"


def summarize(error: BaseException) -> str:
    text = _format(traceback.format_exception_only, error).strip().partition(":")[2]
    return f"{type(error).__name__}:{text}"[:500]


def cause_of(rank: Rank | None, error: BaseException) -> Cause:
    text = summarize(error)
    line = f"{name_of(rank)}: {text}"
    place = frames.own_place(frames.stack_of_lines(traceback.walk_tb(error.__traceback__))[::-1])
    if place:
        line += f" (at {place})"
    return Cause(outcome.kind_of(error, text), line, _format(traceback.format_exception, error))


def announce(rank: Rank | None, error: BaseException | None) -> None:
    """Print a worker's failure now. The main process would wait for the other ranks, which on a TPU never return."""
    if rank and is_failure(error):
        log.write(f"Core {rank.global_rank} failed:\n{_format(traceback.format_exception, error)}")


def _format(format: Callable[[BaseException], list[str]], error: BaseException) -> str:
    try:
        return redact.hide_in_output("".join(format(error)))
    except Exception:  # the exception's own methods may raise
        return f"{type(error).__name__}: it cannot be printed\n"


def exit_code(job: Job, asked: int | None) -> int:
    """Return the run's exit code: the one that was asked for, or else 1 after a failure and 143 after preemption."""
    if asked is not None:
        return asked
    judged = job.outcome()
    if judged.failures:
        return 1
    return shutdown.TERMINATED if judged.is_cut_short else 0


class FailureReport:
    """Keeps the run's tags, ``failure`` and preemption in line with the job. Hold the lifecycle's lock to use it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._shown: list[Cause] = []
        self._is_marked = self._is_settled = False

    def show(self, client: RunClient | None, is_settled: bool | None = None) -> None:
        """A stage ``is_settled`` once all its processes have had their say. With None, that stays as it was."""
        if is_settled is not None:
            self._is_settled = is_settled
        if client is None:
            return
        client.follow_labels()
        judged = self._job.outcome(self._is_settled)
        if judged.is_preempted and not self._is_marked:
            self._is_marked = True
            client.try_call("mark the run as preempted", annotate.mark_as_preempted)
        found = [cause._replace(at=0) for cause in judged.failures]
        if found != self._shown:
            self._shown = found
            client.try_call(
                "show the failure on the run", lambda run: annotate.show_failures(run, client.discovery, found)
            )
