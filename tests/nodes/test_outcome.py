"""What errors, deaths and signals add up to, in each order."""

import pytest
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_wandb_xla.job import outcome
from lightning_wandb_xla.job.outcome import Cause

KINDS = {name.lower(): getattr(outcome, name) for name in ("ERROR", "UNWINDING", "ECHO", "EXIT", "DEATH", "SIGTERM")}
KINDS["worker"] = outcome.WORKER_SIGTERM


def causes(text):
    return [Cause(KINDS[word], "" if word in ("sigterm", "worker") else word) for word in text.split()]


@pytest.mark.parametrize(
    ("told", "own", "failures", "is_preempted"),
    [
        ("", "", "", False),
        ("", "worker death echo sigterm exit", "", True),
        ("", "sigterm error death", "error", True),
        ("", "worker death", "death", False),
        ("", "death sigterm", "death", False),
        ("", "echo sigterm", "echo", False),
        ("", "echo death", "echo death", False),
        ("", "echo exit error", "error echo exit", False),
        ("error", "sigterm", "error", False),
        ("error", "echo error", "error echo", False),
        ("echo death", "echo", "death echo", False),
        ("sigterm", "echo", "", True),
        ("unwinding", "", "", False),
        ("unwinding", "echo", "unwinding echo", False),
        ("unwinding sigterm", "", "unwinding", False),
    ],
)
def test_each_order(told, own, failures, is_preempted):
    found = outcome.judge(causes(told), causes(own), has_other_hosts=False)
    assert ([cause.line for cause in found.failures], found.is_preempted) == (failures.split(), is_preempted)


def test_a_workers_death_of_sigterm_is_not_shown_before_the_launcher_can_have_had_its_own():
    assert outcome.judge([], causes("worker death echo"), False, is_settled=False) == ([], False, True)


@pytest.mark.parametrize(
    ("told", "own", "points"),
    [("", "echo", True), ("", "death", True), ("death", "", False), ("", "error echo", False)],
)
def test_only_what_may_be_an_echo_points_to_other_hosts(told, own, points):
    assert ("another host" in outcome.judge(causes(told), causes(own), True).failures[0].line) == points


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("Connection closed by peer [127.0.0.1]:4"), outcome.ECHO),
        (ConnectionResetError("Connection reset by peer"), outcome.ERROR),
        (RuntimeError("CUDA out of memory"), outcome.ERROR),
        (SIGTERMException(), outcome.EXIT),
    ],
)
def test_kinds(error, kind):
    assert outcome.kind_of(error, str(error)) == kind
