"""Unequal graphs can hang a TPU even where their collectives agree, so compare the graphs themselves."""

import pytest
import torch
from harness import STEP, Job
from histogram_cases import assert_matches_numpy

pytestmark = [pytest.mark.xla, pytest.mark.slow]
LOOPS = ("none", "metrics", "pending", "before", "everywhere", "rank-zero", "unwatched")
STEPS, WATCHED = 4, 2  # in the epoch that is measured


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    others = ("cleared-everywhere", "cleared-alone", "alone")
    return Job(tmp_path_factory.mktemp("job"), "same_graphs.py", *LOOPS, *others, layout="v4-8").wait()


def added(job, scenario, counter):
    def by_core(name):
        return [note[counter] for note in sorted(job.notes(name), key=lambda note: note["ordinal"])]

    return [ours - base for ours, base in zip(by_core(scenario), by_core("none"), strict=True)]


@pytest.mark.parametrize("scenario", LOOPS)
def test_every_core_runs_the_same_graphs(job, scenario):
    notes = job.notes(scenario)
    assert len(notes) == 4 and len(notes[0]["graphs"]) >= STEPS
    assert all((note["graphs"], note["executions"]) == (notes[0]["graphs"], notes[0]["executions"]) for note in notes)


def test_a_logged_step_is_one_small_graph_and_one_transfer_on_the_writer(job):
    for scenario in ("metrics", "pending"):  # the epoch's last rows are read together
        writers, *others = added(job, scenario, "transfers")
        assert 0 < writers <= STEPS and others == [0, 0, 0]
    training = job.notes("none")[0]["graphs"]
    assert [graph for graph in job.notes("metrics")[0]["graphs"] if graph in training] == training
    assert added(job, "metrics", "executions") == [STEPS] * 4


@pytest.mark.parametrize("scenario", ["before", "everywhere"])
def test_a_watch_on_every_core_is_an_execution_for_each_kind_and_no_further_transfer(job, scenario):
    assert added(job, scenario, "executions") == [STEPS + 2 * WATCHED] * 4
    assert added(job, scenario, "transfers") == [STEPS, 0, 0, 0]


def test_a_watch_on_rank_zero_alone_adds_no_device_operation(job):
    assert job.notes("rank-zero")[0]["graphs"] == job.notes("metrics")[0]["graphs"]
    assert added(job, "rank-zero", "executions") == added(job, "metrics", "executions")


@pytest.mark.parametrize("scenario", ["before", "everywhere", "rank-zero"])
def test_watch_logs_the_true_values(job, scenario):
    rows = [row for row in job.run(scenario).history if "gradients/linear.weight" in row]
    assert [row[STEP] for row in rows] == [1, 3, 5, 7]
    for kind, tensor in zip(("gradients", "parameters"), torch.load(job.folder / f"{scenario}.pt"), strict=True):
        assert_matches_numpy(rows[-1], kind, "linear.weight", tensor)


def test_unwatch_in_a_worker(job):
    assert [step for step, _ in job.run("unwatched").series("gradients/linear.weight")] == [1, 3]
    assert added(job, "unwatched", "executions") == added(job, "metrics", "executions")


def test_gradients_that_are_cleared_before_the_sync(job):
    assert job.run("cleared-everywhere").series("gradients_norm/weight") == [
        (1, pytest.approx(6)),
        (3, pytest.approx(10)),
    ]
    assert job.run("cleared-alone").series("gradients_norm/weight") == []
    assert len(job.warnings) == job.output.count("Call watch() on every core") == 1


def test_what_the_writer_does_alone_runs_no_graph(job):
    assert [note["executions"] for note in job.notes("alone")] == [0] * 4
    history = job.run("alone").history
    assert history[0]["pending"] == 6 and [row["plain"] for row in history[1:]] == list(range(1100))
