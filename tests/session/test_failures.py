"""Which failure a run shows first. When one core fails, the others mostly fail because of it."""

import os
import subprocess

import pytest

from lightning_wandb_xla.job import failures
from lightning_wandb_xla.job.folder import SharedFolder, process_name


@pytest.fixture
def folder(tmp_path):
    folder = SharedFolder(str(tmp_path / "root" / f"{process_name(os.getpid())}-0"))
    folder.create()
    return folder


def die(folder, ordinal):
    with subprocess.Popen(["true"]) as process:
        folder.post(f"running-{ordinal}", process.pid)


def post(folder, ordinal, error):
    failures.post(folder, ordinal, failures.cause_of(ordinal, error))


def lines(folder):
    return [cause.line for cause in failures.found(folder)]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_core_that_raised_first_is_first(folder, order):
    for ordinal in order:
        post(folder, ordinal, ValueError("boom"))
    assert lines(folder) == [f"core {ordinal}: ValueError: boom" for ordinal in order]


def test_a_core_that_died_first_is_first(folder):
    die(folder, 1)
    post(folder, 0, RuntimeError("closed by peer"))
    die(folder, 2)
    assert lines(folder) == [
        "core 1: its process died",
        "core 0: RuntimeError: closed by peer",
        "core 2: its process died",
    ]


def test_how_a_failed_core_exits_does_not_replace_its_error(folder):
    post(folder, 1, ValueError("boom"))
    post(folder, 0, RuntimeError("closed by peer"))
    post(folder, 1, SystemExit(1))
    assert lines(folder) == ["core 1: ValueError: boom", "core 0: RuntimeError: closed by peer"]


def test_the_error_that_ends_the_script_replaces_one_that_it_caught(folder):
    post(folder, None, ValueError("caught"))
    post(folder, None, ValueError("not caught"))
    assert lines(folder) == ["the launcher: ValueError: not caught"]
