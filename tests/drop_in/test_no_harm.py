"""Code that never asked for the logger, and faults in our own plumbing."""

import errno
import os
import resource
import shutil
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import cloudpickle
import common
import pytest
import torch
import wandb
from harness import Job
from internals import session_of
from lightning.pytorch.callbacks import LambdaCallback

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run, read_runs
from lightning_wandb_xla.util import console, threads
from lightning_wandb_xla.util.log import LoggingWarning


def test_everything_is_as_it_was_found_after_the_last_run(tmp_path):
    job = Job(tmp_path, "compare_with_before.py").wait()
    assert {"wandb.init", "wandb.log", "hooks", "SIGTERM"} <= set(job.note("open")["changed"])
    assert job.note("one left")["changed"] != [] and job.note("finished")["changed"] == []
    assert job.note("lightning open")["changed"] != [] and job.note("lightning gone")["changed"] == []


def test_a_logger_that_watches_nothing_leaves_optimizers_alone(here):
    with XlaSafeWandbLogger() as logger:
        logger.log_metrics({"a": 1}, 0)
        assert not sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks


def test_wandb_can_be_mocked_and_pickled_while_a_run_is_open(here):
    with XlaSafeWandbLogger() as logger:
        with mock.patch("wandb.log") as log:
            common.trainer(logger, callbacks=[LambdaCallback(on_train_start=lambda *_: wandb.log({"a": 1}))]).fit(
                common.Regression()
            )
        wandb.log({"a": 2})
        assert type(wandb) is types.ModuleType and cloudpickle.loads(cloudpickle.dumps(lambda: wandb))() is wandb
    assert log.mock_calls == [mock.call({"a": 1})] and [value for _, value in read_run(here).series("a")] == [2]


def test_the_users_own_run_keeps_the_globals(here):
    with wandb.init(id="theirs") as theirs:
        with XlaSafeWandbLogger(id="ours") as logger:
            assert wandb.run is theirs and logger.experiment is not theirs
        assert wandb.run is theirs and wandb.log == theirs.log


class Unprintable(Exception):
    def __getattr__(self, name):
        if name == "__notes__" and sys._getframe(1).f_globals["__name__"] == "traceback":
            raise KeyError(name)
        raise AttributeError(name)

    def __str__(self):
        raise RuntimeError("no text")


@pytest.mark.parametrize("error", [MemoryError("mine"), Unprintable()], ids=["file blocked", "unprintable"])
@pytest.mark.swallows
def test_a_failure_that_cannot_be_reported_is_still_the_users(here, error):
    def fail(*args):
        Path(logger.experiment.dir, "failure.txt").mkdir()
        raise error

    logger = XlaSafeWandbLogger()
    with pytest.warns(LoggingWarning, match="Could not show the failure"), pytest.raises(type(error)) as caught:
        common.trainer(logger, callbacks=[LambdaCallback(on_train_batch_end=fail)]).fit(common.Regression())
    logger.finish()
    assert caught.value is error and read_run(here).exit_code == 1 and "failed" in read_run(here).tags


def no_space(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("fault", ["emptied", "full"])
def test_the_temporary_folder_is_emptied_or_full(here, monkeypatch, recwarn, fault):
    def fail(trainer, model):
        if fault == "emptied":
            shutil.rmtree(session_of(logger).job.folder.path)
        if trainer.current_epoch == 2:
            raise KeyError("mine")

    if fault == "full":
        write = Path.write_text
        monkeypatch.setattr(
            Path, "write_text", lambda to, *a, **k: (no_space if "-xla-" in str(to) else write)(to, *a, **k)
        )
    with XlaSafeWandbLogger(log_model="all") as logger, pytest.raises(KeyError):
        callbacks = [LambdaCallback(on_train_epoch_start=fail)]
        common.trainer(logger, max_epochs=3, enable_checkpointing=True, callbacks=callbacks).fit(common.Regression())
    run, said = read_run(here), [one for one in recwarn if one.category is LoggingWarning]
    assert (run.series("tag"), len(run.artifacts), run.exit_code) == (common.tags(8), 2, 1)
    assert len(said) == (fault == "full")


@pytest.mark.swallows
def test_no_free_descriptor_never_raises_and_each_lost_row_is_counted(here, capsys):
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []

    def use_up(*args):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        held.append(True)

    with XlaSafeWandbLogger(per_core=True) as logger, pytest.warns(LoggingWarning) as caught:
        common.trainer(logger).fit(common.Regression())  # so that all is imported
        try:
            common.trainer(logger, callbacks=[LambdaCallback(on_train_start=use_up)]).fit(common.Regression())
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    run = read_run(here)
    assert held and run.series("tag") == common.tags(4) * 2 and run.exit_code == 0
    assert len(run.series("per_core/tag/0")) + len(run.series("per_core/val/0")) + run.summary["lost_rows"] == 10
    assert any("Too many open files" in str(one.message) for one in caught)
    assert f"did not reach the run: {run.summary['lost_rows']} because" in capsys.readouterr().err


def test_the_script_removes_the_services_variable(here):
    wandb.setup()
    del os.environ["WANDB_SERVICE"]  # monkeypatch would put it back once that service has ended
    with XlaSafeWandbLogger(log_model=True) as logger:
        common.trainer(logger, enable_checkpointing=True).fit(common.Regression())
    assert (read_run(here).series("tag"), len(read_run(here).artifacts)) == (common.tags(4), 1)


@pytest.mark.parametrize(("fault", "rows", "lost"), [("variable", 8, None), ("socket", 4, 5)])
def test_a_worker_cannot_find_the_service(tmp_path, fault, rows, lost):
    """The launcher's own connection goes on working."""
    job = Job(tmp_path, "service_hidden.py", fault).wait()
    run = job.run()
    assert (len(run.series("tag")), run.summary.get("lost_rows"), run.exit_code) == (rows, lost, 0)
    assert len(job.warnings) == (2 if lost else 0)
    if lost:
        assert "cannot reach the run" in job.warnings[0] and "did not reach the run: 5 because" in job.warnings[1]
        assert len((run.path / "unsent-rows.jsonl").read_text().splitlines()) == lost


def test_writes_before_the_run_exists_are_kept_by_value(here, monkeypatch):
    monkeypatch.setenv("NODE_RANK", "1")
    with XlaSafeWandbLogger() as logger:
        values, step, config = {"tensor": torch.tensor(1.0), "list": [1]}, torch.tensor(3), {"layers": [1]}
        logger.log_metrics(values, step)
        logger.experiment.log({"direct": 1}, step=step)
        logger.experiment.config.update(config)
        logger.experiment.summary["best"] = values["list"]
        assert read_runs(here) == []
        for tensor in (values["tensor"], step):
            tensor += 1
        for items in (values["list"], config["layers"]):
            items.append(2)
    run = read_run(here)
    assert (run.series("tensor"), run.series("list"), run.series("direct", "_step")) == ([(3, 1)], [(3, [1])], [(3, 1)])
    assert (run.config, run.summary["best"]) == ({"layers": [1]}, [1])


def test_a_step_object_is_read_when_it_is_logged(here):
    with XlaSafeWandbLogger() as logger:
        session_of(logger).sender.put((gate := threading.Event()).wait, rows=0)
        logger.experiment.log({"a": 1}, step=(step := torch.tensor(3)))
        step += 1
        gate.set()
    assert read_run(here).series("a", "_step") == [(3, 1)]


@pytest.mark.parametrize("launch", [False, True])
def test_choosing_offline_at_the_login_prompt(online, monkeypatch, launch):
    monkeypatch.delenv("WANDB_API_KEY")
    with mock.patch("wandb.sdk.lib.wbauth.authenticate_session", return_value=None) as prompt:
        for _ in range(2):
            with XlaSafeWandbLogger(eager=not launch) as logger:
                if launch:
                    session_of(logger).prepare_for_worker()
                logger.log_metrics({"a": 1}, 0)
    assert prompt.call_count == 1 and online.runs == []
    assert [(run.path.name[:7], run.series("a")) for run in read_runs(".")] == [("offline", [(0, 1)])] * 2


def test_overlapping_trials_leave_nothing_on_the_streams(here):
    before = dict(vars(sys.stdout)), dict(vars(sys.stderr))
    first, second = (console.listening(lambda stream, text: heard.append(text)) for _ in range(2))
    heard = []
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    sys.stdout.write("once")
    second.__exit__(None, None, None)
    assert heard == ["once"] and (vars(sys.stdout), vars(sys.stderr)) == before


@pytest.mark.swallows
def test_an_error_in_a_background_thread_is_seen():
    with pytest.warns(LoggingWarning, match="Could not divide: ZeroDivisionError"):
        threads.run_in_thread("divide", lambda: 1 / 0).result(60)


def test_a_lock_that_another_thread_holds_is_free_in_a_forked_child():
    lock, is_held, is_forked = threads.new_lock(), threading.Event(), threading.Event()
    holder = threads.start_task(lambda: (lock.acquire(), is_held.set(), is_forked.wait(60), lock.release()))
    is_held.wait(60)
    child = os.fork()
    if child == 0:
        os._exit(not lock.acquire(blocking=False))
    is_forked.set()
    assert os.waitpid(child, 0)[1] == 0 and holder.result(60)
