"""The logger on XLA set-ups other than Lightning's plain data parallelism."""

import common
import pytest
import torch
from harness import Job, free_port, script_named
from histogram_cases import assert_matches_numpy

pytestmark = pytest.mark.xla


@pytest.mark.parametrize("first_core", [0, 1])
@pytest.mark.slow
def test_torchrun_gives_one_run_whichever_rank_has_ordinal_zero(tmp_path, first_core):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    prefix = [*launcher, "-m", "lightning_wandb_xla", "emulate", "--layout", "2x1", "--first-core", first_core]
    job = Job(tmp_path, "spmd_and_fsdp.py", "torchrun", prefix=prefix).wait()
    assert [(run.series("tag"), run.exit_code) for run in job.runs] == [(common.tags(3), 0)] * 2
    early = job.run("early")
    assert (early.config, early.summary["after"], job.warnings) == ({"rank": str(first_core)}, 0, [])


@pytest.mark.slow
def test_two_slices_give_one_run_and_no_core_asks_the_metadata_server(tmp_path):
    job = Job(
        tmp_path, "--slices", 2, script_named("spmd_and_fsdp.py"), "hosts", layout="2x1", hosts=2, first_core=2
    ).wait()
    assert sorted((note["ordinal"], note["host"]) for note in job.notes("where")) == [(0, 1), (1, 1), (2, 0), (3, 0)]
    assert (job.run().series("tag"), job.run("host1").exit_code, job.warnings) == (common.tags(4), 0, [])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "spmd_and_fsdp.py", "fsdp", "spmd", layout="2x2").wait()


def test_spmd_defers_metrics(job):
    run, note = job.run("spmd"), job.note("spmd")
    assert 0 < note["transfers"] <= 6 + 2  # the watched step has one for each kind
    assert len(run.series("m9")) == 6 and run.summary["m9"] == pytest.approx(note["loss"] + 9)
    assert run.history[-1]["sharded"] == common.X[:8].tolist()


def test_watch_is_exact_for_a_sharded_parameter(job):
    (row,) = [row for row in job.run("spmd").history if "gradients/weight" in row]
    for kind, tensor in zip(("gradients", "parameters"), torch.load(job.folder / "spmd.pt"), strict=True):
        assert_matches_numpy(row, kind, "weight", tensor)


def test_fsdp_logs_and_is_watched_once_every_core_is_known_to(job):
    run = job.run("fsdp")
    assert run.series("tag") == common.tags(3) and len(run.series("gradients/weight")) == 2 and job.warnings == []


def test_an_evaluation_loops_graphs_do_not_grow_with_its_batches(tmp_path):
    job = Job(tmp_path, "spmd_and_fsdp.py", "evaluation", layout="1x1").wait()
    for stage in ("validate", "test", "predict"):
        short, long = job.notes(stage)
        assert long["compiles"] == 0 and long["executions"] - short["executions"] >= 30 / 2
        assert [value for _, value in job.run(f"{stage}40").series("direct")] == [2] * 40
