"""``watch`` of sharded models, against the whole tensors."""

from unittest import mock

import common
import pytest
import torch
from harness import Job
from histogram_cases import assert_matches_numpy
from internals import session_of
from reports import said
from torch.distributed.fsdp import fully_shard

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run
from lightning_wandb_xla.watch import histogram, histogram_dtensor

WAYS = ["fsdp", "hybrid", "tensor", "both"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    others = ("one rank", "leaving", "leaving at once", "fault", "before the launch")
    return Job(tmp_path_factory.mktemp("job"), "watched_shards.py", *WAYS, *others).wait()


def each(kinds):
    return [(kind, name, tensor) for kind, named in kinds.items() for name, tensor in named.items()]


def watched(run):
    return {key for key in run.summary if key.startswith(("gradients_norm/", "parameters_norm/"))}


@pytest.mark.parametrize("way", WAYS)
def test_dtensors_have_the_statistics_of_the_whole_tensors(job, way):
    rows, seen = job.run(way).history, torch.load(job.folder / f"{way}.pt")
    assert len(rows) == len(seen) == 3 and said(job, way) == []
    for row, kinds in zip(rows, seen, strict=True):
        for kind, name, tensor in each(kinds):
            assert_matches_numpy(row, kind, name, tensor)
            assert row[f"{kind}/{name}"] == histogram.stats(tensor).as_row(kind, name)[f"{kind}/{name}"]
    assert rows[2]["gradients_nonfinite/0.weight"] == (2 if way == "fsdp" else 0)


@pytest.mark.parametrize(
    ("way", "steps", "warning"),
    [("one rank", [], "on every rank"), ("leaving", [0], "on every rank"), ("fault", [0, 2], "another rank could not")],
)
def test_no_rank_is_left_alone_in_a_collective(job, way, steps, warning):
    run, (text,) = job.run(way), said(job, way)
    assert [step for step, _ in run.series("gradients_norm/0.weight")] == steps
    assert run.series("tag") == common.tags(3) and warning in text


def test_a_rank_that_stops_before_the_first_step_is_not_waited_for(job):
    run = job.run("leaving at once")
    assert (run.series("tag"), watched(run)) == (common.tags(3), set())


def test_a_watch_from_before_the_process_group_counts_a_first_step_that_begins_with_gathered_parameters(job):
    run = job.run("before the launch")
    assert [step for step, _ in run.series("gradients_norm/0.weight")] == [1] and said(job, "before the launch") == []


def test_a_stage_may_begin_between_the_answer_to_a_roll_call_and_the_question(here):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with XlaSafeWandbLogger() as logger:
            logger.watch(model := torch.nn.Linear(4, 1), "parameters", 1)
            session_of(logger).job.mirror.begin_stage("later")
            torch.optim.SGD(fully_shard(model).parameters()).step()
    finally:
        torch.distributed.destroy_process_group()
    assert watched(read_run(here)) == {"parameters_norm/weight", "parameters_norm/bias"}


def assert_like_the_whole_model(job, way, first_step):
    run, seen = job.run(way), torch.load(job.folder / "whole.pt")
    assert run.series("tag") == common.tags(7) and len(watched(run)) == 8 and said(job, way) == []
    rows = [row for row in run.history if "gradients/0.weight" in row]
    for row, kinds in zip(rows, seen[first_step:], strict=True):
        for kind, name, tensor in each(kinds):
            ours, theirs = row[f"{kind}/{name}"], histogram.stats(tensor).as_row(kind, name)[f"{kind}/{name}"]
            assert (sum(ours["values"]), row[f"{kind}_nonfinite/{name}"]) == (tensor.numel(), 0)
            # The two models round differently, so a value at a bin's edge may be in the next.
            assert sum(abs(a - b) for a, b in zip(ours["values"], theirs["values"], strict=True)) <= 2
            assert ours["bins"] == pytest.approx(theirs["bins"], rel=1e-3, abs=1e-4)
            assert row[f"{kind}_norm/{name}"] == pytest.approx(tensor.norm().item(), rel=1e-4)


@pytest.mark.xla
def test_xla_fsdps_padded_parts_have_the_statistics_of_a_whole_copy(tmp_path):
    job = Job(tmp_path, "watched_xla_shards.py", "flat", "fault", layout="2x1").wait()
    assert_like_the_whole_model(job, "flat", 0)
    late = [note for note in job.notes("compiles") if note["step"] >= 4 and note["way"] == "flat"]
    assert len({(note["pid"], note["count"]) for note in late}) == 2  # each process has stopped compiling
    # One core cannot run its graph in two steps, and the other must not be left in that graph's collectives.
    run, (warning,) = job.run("fault"), said(job, "fault")
    whole = dict(job.run("flat").series("gradients_norm/0.weight"))
    assert run.series("tag") == common.tags(7) and "a rank could not" in warning
    assert dict(run.series("gradients_norm/0.weight")) == {step: whole[step] for step in (0, 1, 3, 5, 6)}


@pytest.mark.xla
@pytest.mark.slow
def test_xla_fsdps_other_ways_on_threads(tmp_path):
    job = Job(
        tmp_path, "watched_xla_shards.py", "rows", "each core", "one core", "joined", "changed", layout="2x2"
    ).wait()
    assert_like_the_whole_model(job, "rows", 0)
    assert_like_the_whole_model(job, "each core", 1)
    assert len(job.run("changed").series("gradients/0.weight")) == 3 and "first settings" in said(job, "changed")[0]
    for way, warning in (("one core", "on every rank"), ("joined", "has flattened")):
        (text,) = said(job, way)
        assert warning in text and job.run(way).series("tag") == common.tags(7) and not watched(job.run(way))


@pytest.mark.xla
@pytest.mark.slow
def test_on_a_pod_xla_fsdp_needs_watch_model(tmp_path):
    job = Job(tmp_path, "watched_xla_shards.py", "flat", "each core", layout="1x2", hosts=2).wait()
    (warning,) = job.warnings
    assert "which a TPU pod needs" in warning and not watched(job.run("host0/each core"))
    assert len(watched(job.run("host0/flat"))) == 8


def test_only_the_smallest_unreduced_gradients_are_copied():
    def tensor(size, is_partial):
        return mock.Mock(numel=lambda: size, placements=[mock.Mock(is_partial=lambda: is_partial)])

    half = histogram.CHUNK // 2
    tensors = [tensor(half + 1, True), None, tensor(9 * half, False), tensor(half, True), tensor(5, True)]
    assert histogram_dtensor.too_costly(tensors) == [0]
