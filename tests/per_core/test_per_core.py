import os
import time
from unittest import mock

import common
import pytest
import torch
from harness import STEP, Job, without_times, xla
from internals import session_of

from lightning_wandb_xla import XlaSafeWandbLogger, loop, per_core
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.status import RankStatus
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.testing import read_run
from lightning_wandb_xla.util.timeouts import timeouts


@pytest.fixture(
    scope="module", params=[xla(("tpu", "2x2", 4), id="2x2", slow=True), pytest.param(("ddp", None, 2), id="ddp")]
)
def job(request, tmp_path_factory):
    setup, layout, cores = request.param
    arguments = ["--setup", setup, "--logger", '{"per_core": true, "watch_model": "all", "watch_log_freq": 2}']
    job = Job(tmp_path_factory.mktemp("job"), "fit.py", *arguments, layout=layout).wait()
    job.cores, job.on_xla = cores, bool(layout)
    return job


def test_each_cores_own_value_is_on_the_same_axis(job):
    run = job.run()
    assert run.series("tag") == common.tags(4) and run.summary["per_core/row_before/0"] == 3
    for core in range(job.cores):
        assert run.series(f"per_core/tag/{core}") == [(step, tag + core) for step, tag in common.tags(4)]


def test_a_synced_metric_shows_each_cores_own_part(job):
    run = job.run()
    for name in ("synced_step", "synced_epoch"):
        assert run.summary[name] == (job.cores - 1) / 2
        assert [run.summary[f"per_core/{name}/{core}"] for core in range(job.cores)] == list(range(job.cores))


def test_step_times_and_compile_counts(job):
    summary = job.run().summary
    for core in range(job.cores):
        assert summary[f"per_core/step_time/{core}"] > 0
        assert (summary.get(f"per_core/xla_compiles/{core}", 0) > 0) == job.on_xla


def test_watch_model_logs_once_a_watched_step(job):
    assert [step for step, _ in job.run().series("gradients/linear.weight")] == [1, 3]


def post(folder, rank, values):
    outbox = per_core.Outbox(folder, rank)
    loop.forget(outbox)
    outbox.add(outbox.make_row(values))


def tick(logger):
    session_of(logger).plugins.each(lambda plugin: plugin.on_tick(None))


def test_the_main_rows_are_unchanged(here):
    def main_rows(per_core):
        with XlaSafeWandbLogger(save_dir=str(per_core), per_core=per_core) as logger:
            logger.log_metrics({"a": 1}, 1)
            logger.finalize("success")
            logger.experiment.log({"half": 1}, commit=False)
            tick(logger)  # the per-core row arrives in the middle of the user's
            logger.experiment.log({"other half": 1})
            logger.log_metrics({"a": 2}, 2)
        rows = without_times(read_run(str(per_core)).history)
        assert [row[STEP] for row in rows if "per_core/a/0" in row] == ([1, 2] if per_core else [])
        return [{k: v for k, v in row.items() if k != "_step"} for row in rows if "per_core/a/0" not in row]

    assert main_rows(True) == main_rows(False)


def test_the_launcher_leaves_the_rows_to_a_writer_that_is_running(here):
    with XlaSafeWandbLogger(per_core=True) as logger:
        folder = session_of(logger).job.folder
        folder.write("status-0", RankStatus(Rank(0, 2, 0, 0), os.getppid(), running=True))
        post(folder, 1, {"a": 1, STEP: 0})
        tick(logger)
        assert len(folder.read_all("row-")) == 1
        folder.remove("status-0")
        tick(logger)
        assert folder.read_all("row-") == {}
    assert read_run(here).series("per_core/a/1") == [(0, 1)]


def test_a_writer_and_its_child_neither_double_a_row_nor_replace_one(tmp_path, monkeypatch):
    """Both are core 0. The child collects between the parent's reading of the rows and their removal."""
    parent, child, rows = SharedFolder(str(tmp_path)), SharedFolder(str(tmp_path)), []
    post(parent, 0, {"a": 1, STEP: 0})
    with mock.patch("os.getpid", return_value=os.getppid()):
        post(child, 0, {"a": 2, STEP: 0})

    def read_all(prefix):
        notes = SharedFolder.read_all(parent, prefix)
        per_core.collect(child, rows.append)
        return notes

    monkeypatch.setattr(parent, "read_all", read_all)
    per_core.collect(parent, rows.append)
    assert sorted(row.data["per_core/a/0"] for row in rows) == [1, 2]


@pytest.mark.parametrize("shared", [True, False], ids=["another TMPDIR", "a private one"])
@pytest.mark.slow
def test_ranks_with_different_temporary_folders(tmp_path, shared):
    job = Job(tmp_path, "own_tmpdir.py", int(shared)).wait()
    run = job.run()
    assert run.series("tag") == common.tags(4) and len(run.series("per_core/tag/1")) == 4 * shared
    assert [message.partition(" because this rank does not share")[0] for message in job.warnings] == (
        [] if shared else ["Rows are being lost", "Rows that did not reach the run: 5"]
    )


def test_an_error_of_the_device_reaches_the_script(here):
    """A device raises it once, at whichever read comes first."""

    class FailsOnce(torch.Tensor):
        errors = [RuntimeError("out of memory")]

        def item(self):
            if self.errors:
                raise self.errors.pop()
            return 0.0

    with XlaSafeWandbLogger(per_core=True) as logger, pytest.raises(RuntimeError, match="out of memory"):
        logger.log_metrics({"a": torch.ones(()).as_subclass(FailsOnce)}, 0)


def test_a_run_that_another_thread_ends_waits_for_no_rank(here, monkeypatch):
    """SIGTERM's thread has less time than that wait may take."""
    monkeypatch.setattr(timeouts, "per_core", 60)
    session = session_of(XlaSafeWandbLogger(per_core=True))
    session.plugins.start_rank(Rank(0, 2, 0, 0))
    session.job.folder.write("status-1", RankStatus(Rank(1, 2, 1, 0), os.getppid(), running=True))
    start = time.monotonic()
    session.end_run(None)
    assert time.monotonic() - start < 50 and read_run(here).exit_code == 0
