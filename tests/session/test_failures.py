"""Which failure a run shows first. When one core fails, the others mostly fail because of it."""

import subprocess

import pytest

from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.session import failures
from lightning_wandb_xla.util.log import WarningCache


@pytest.fixture
def job(tmp_path):
    return Job(str(tmp_path), WarningCache())


def die(job, number):
    with subprocess.Popen(["true"]) as process:
        job.update(Rank(number, 4, number, 0), running=True, pid=process.pid)


def post(job, number, error):
    rank = None if number is None else Rank(number, 4, number, 0)
    job.add_cause(rank, failures.cause_of(rank, error))


def lines(job):
    return [cause.line for cause in job.outcome().failures]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_core_that_raised_first_is_first(job, order):
    for number in order:
        post(job, number, ValueError("boom"))
    assert lines(job) == [f"core {number}: ValueError: boom" for number in order]


def test_a_core_that_died_first_is_first(job):
    die(job, 1)
    post(job, 0, RuntimeError("closed by peer"))
    die(job, 2)
    assert lines(job) == [
        "core 1: its process died",
        "core 0: RuntimeError: closed by peer",
        "core 2: its process died",
    ]


def test_how_a_failed_core_exits_does_not_replace_its_error(job):
    post(job, 1, ValueError("boom"))
    post(job, 0, RuntimeError("closed by peer"))
    post(job, 1, SystemExit(1))
    assert lines(job) == ["core 1: ValueError: boom", "core 0: RuntimeError: closed by peer"]


def test_the_error_that_ends_the_script_replaces_one_that_it_caught(job):
    post(job, None, ValueError("caught"))
    post(job, None, ValueError("not caught"))
    assert lines(job) == ["the launcher: ValueError: not caught"]


def test_a_new_stage_forgets_errors_and_deaths_and_hears_the_same_ranks_next(job):
    post(job, 0, ValueError("old"))
    die(job, 1)
    assert len(lines(job)) == 2
    job.clear_causes()
    assert lines(job) == []
    post(job, 0, ValueError("new"))
    assert lines(job) == ["core 0: ValueError: new"]


@pytest.mark.parametrize(
    ("kinds", "asked", "code"),
    [("", None, 0), ("error", None, 1), ("error", 0, 0), ("", 3, 3), ("sigterm echo", None, 143), ("sigterm", None, 0)],
)
def test_the_exit_code(job, kinds, asked, code):
    for kind in kinds.split():
        job.add_cause(None, Cause(kind, kind))
    assert failures.exit_code(job, asked) == code
