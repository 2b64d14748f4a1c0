"""Deferred metrics and watch on one XLA device, against the stock logger and XLA's own counters."""

import pytest
import torch
from harness import Job, without_times
from histogram_cases import assert_matches_numpy

from lightning_wandb_xla.watch.histogram import Stats

pytestmark = pytest.mark.xla
BF16 = pytest.param("bf16", marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "one_xla_device.py", layout="1x1").wait()


@pytest.fixture(scope="module")
def bf16(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "one_xla_device.py", layout="1x1", env={"XLA_USE_BF16": "1"}).wait()


@pytest.mark.parametrize("name", ["plain", "own-step", "accumulation", "mid-epoch", "beside-csv", BF16])
def test_rows_and_trainer_state_equal_the_stock_loggers(request, name):
    job = request.getfixturevalue("bf16" if name == "bf16" else "job")
    stock, ours = (without_times(job.run(f"{name}/{kind}").history) for kind in ("WandbLogger", "XlaSafeWandbLogger"))
    assert len(stock) > 8 and any("direct" in row for row in stock)
    assert ours == [pytest.approx(row, rel=0.02 if name == "bf16" else 1e-5) for row in stock]
    assert [{key: type(row[key]) for key in row} for row in ours] == [{k: type(row[k]) for k in row} for row in stock]
    (metrics, *rest), (our_metrics, *our_rest) = (note["state"] for note in job.notes(name))
    assert our_rest == rest and our_metrics == [pytest.approx(one, rel=0.02) for one in metrics]


def test_another_logger_gets_what_it_got_before(job):
    stock, ours = (file.read_text() for file in sorted(job.folder.glob("beside-csv/*/*/version_0/metrics.csv")))
    assert ours == stock and "val_epoch" in ours


def counts(job, name):
    note = job.note(f"count {name}")
    return [note[key] for key in ("transfers", "executions", "all_compiles")]


def test_ten_metrics_cost_one_transfer_and_one_small_graph(job):
    assert counts(job, "none")[:2] == [0, 1]
    assert counts(job, "ours") in ([1, 2, 1], [1, 2, 0])  # an earlier scenario may have compiled it
    assert counts(job, "undeferred") == [10, 1, 0]


def test_a_watched_step_adds_an_execution_for_each_kind_and_one_compile(job):
    assert counts(job, "watch") == [1, 4, 1]
    assert sum(key.startswith(("gradients/", "parameters/")) for key in job.run("count/watch").history[0]) == 48


def test_a_value_is_the_one_at_logging_time(job):
    run = job.run("in-place")
    assert [value for _, value in run.series("total")] == [10, 13, 16]
    assert run.history[-1]["pending"] == 32 and run.history[-1]["nested"] == {"int": 16, "flag": True}


def test_an_exception_flushes(job):
    run = job.run("exception")
    assert [step for step, _ in run.series("late")] == [0, 1, 2] and run.exit_code == 1


def test_a_row_trails_by_one_step_at_most(job):
    assert job.notes("trail")[3]["sent"] == 1  # logged after step 1, pending until step 2 has run


@pytest.mark.parametrize("which", ["job", BF16])
def test_histograms_on_the_device_match_numpy(request, which):
    results = torch.load(request.getfixturevalue(which).folder / "histograms.pt")
    assert len(results) > 15
    for tensor, stats in results:
        assert_matches_numpy(Stats(*stats).as_row("k", "n"), "k", "n", tensor)


def test_nothing_is_said(job):
    assert job.warnings == []
