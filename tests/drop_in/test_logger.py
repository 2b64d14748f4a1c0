"""The logger in one process, with the real wandb service."""

import copy
import inspect
import os
import pickle
import re
import threading
import warnings
from unittest import mock

import common
import numpy as np
import pytest
import torch
import wandb
from harness import STEP, Job, without_times
from internals import session_of
from lightning.pytorch.loggers import WandbLogger

from lightning_wandb_xla import XlaRankCallback, XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run, read_runs
from lightning_wandb_xla.util.log import LoggingWarning


def test_it_is_a_subclass_with_the_same_positional_parameters():
    def positional(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(one.name, one.default) for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]

    assert issubclass(XlaSafeWandbLogger, WandbLogger) and positional(XlaSafeWandbLogger) == positional(WandbLogger)


def log_everything(logger):
    logger.log_hyperparams({"nested": {"a": 1}, "function": len})
    logger.log_metrics({"float": 0.5, "int": 3, "text": "ü", "none": None, "tensor": torch.tensor(2.0)}, 4)
    logger.log_metrics({"numpy": np.float32(1.5), "short": np.arange(3), "long": np.arange(99.0), "dict": {"a": [1]}})
    logger.log_image("image", [np.zeros((4, 4, 3), np.uint8)], step=5, caption=["hello"])
    logger.log_video("video", ["clip.gif"], format=["gif"])
    logger.experiment.log({"first half": 1}, commit=False)
    logger.experiment.log({"second half": wandb.Histogram([1, 2, 3])})
    logger.log_table("table", ["a"], [[1]])
    artifact = wandb.Artifact("data", "dataset")
    artifact.add_file("clip.gif")
    logger.experiment.log_artifact(artifact)


def test_rows_equal_the_stock_loggers(here):
    from PIL import Image

    Image.new("RGB", (2, 2)).save("clip.gif")
    for kind in (WandbLogger, XlaSafeWandbLogger):
        log_everything(kind(save_dir=kind.__name__, prefix="p"))
        wandb.finish()
    stock, ours = read_run("WandbLogger"), read_run("XlaSafeWandbLogger")
    assert len(ours.history) == 6 and ours.config == stock.config
    assert [sorted(row) for row in ours.history] == [sorted(row) for row in stock.history]
    for key in ("float", "int", "text", "none", "tensor", "numpy", "short", "long", "dict"):
        assert ours.series(f"p-{key}") == stock.series(f"p-{key}") != []
    assert without_times(ours.history)[4] == without_times(stock.history)[4]
    assert len(ours.files) == len(stock.files) and all((ours.path / "files" / name).is_file() for name in ours.files)
    assert (
        [one["type"] for one in ours.artifacts] == [one["type"] for one in stock.artifacts] == ["run_table", "dataset"]
    )


def test_a_value_is_the_one_at_logging_time(here):
    with XlaSafeWandbLogger() as logger:
        gate = threading.Event()
        session_of(logger).sender.put(gate.wait)
        row = {"tensor": torch.tensor(1.0), "array": np.ones(2), "list": [1]}
        logger.log_metrics(row, 5)
        row["tensor"] += 1
        row["array"] += 1
        row["list"].append(2)
        gate.set()
    assert without_times(read_run(here).history) == [{"tensor": 1, "array": [1, 1], "list": [1], STEP: 5, "_step": 0}]


def test_the_summary_and_the_step_wait_for_earlier_rows(here):
    with XlaSafeWandbLogger() as logger:
        run, box, waiting = logger.experiment, session_of(logger).sender, threading.Event()
        wait = box._progress.wait
        box._progress.wait = lambda timeout: waiting.set() or wait(timeout)
        box.put(waiting.wait)  # no row is sent until someone waits for it
        run.log({"best": 0.4, "other": 1})
        run.summary["best"] = 0.99
        assert (run.summary["other"], run.step) == (1, 1)
    assert read_run(here).summary["best"] == 0.99


def test_a_value_that_wandb_cannot_take_costs_only_its_key(here):
    with XlaSafeWandbLogger() as logger, pytest.warns(LoggingWarning) as caught:
        for step in range(2):
            logger.log_metrics({"good": step, "bad": object(), 5: 1.0}, step)
        logger.finalize("success")
    assert [
        re.search("wandb cannot[^,]*", str(one.message))[0] for one in caught if one.category is LoggingWarning
    ] == [
        "wandb cannot take the value of 'bad'",
        "wandb cannot take the value of 5",
    ]
    assert without_times(read_run(here).history) == [{"good": i, STEP: i, "_step": i} for i in range(2)]


@pytest.mark.parametrize("mode", ["online", "offline", "disabled"])
@pytest.mark.parametrize("eager", [True, False])
def test_copying_is_inert_before_and_after_use(online, mode, eager):
    logger = XlaSafeWandbLogger(mode=mode, eager=eager, settings={"api_key": "5ec2e7" * 7})
    for step in range(2):
        with mock.patch("wandb.init") as init, mock.patch("wandb._attach") as attach:
            data = pickle.dumps(logger)
            copies = [pickle.loads(data), copy.deepcopy(logger)]
            assert [one.version for one in copies] == [logger.version] * 2
        assert (init.call_count, attach.call_count) == (0, 0)
        assert b"5ec2e7" not in data and len(data) < 3000
        copies[step].log_metrics({"tag": 100.0 * step}, step)
    logger.finish()
    found = {"online": online.runs, "offline": read_runs("."), "disabled": []}[mode]
    assert [run.series("tag") for run in found] == ([] if mode == "disabled" else [common.tags(2)])
    assert len(online.runs) == (mode == "online")


def test_nothing_leaks_into_the_environment_and_nothing_warns(here, capfd, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    before = dict(os.environ)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with XlaSafeWandbLogger(offline=True, id="named") as logger:
            logger.log_metrics({"a": 1})
    assert os.environ.items() - before.items() == {("WANDB_SERVICE", os.environ["WANDB_SERVICE"])}
    assert "WARNING" not in capfd.readouterr().err.replace(common.OFFLINE_RESUME, "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"projekt": "p"}, "Unknown argument 'projekt'.*Did you mean 'project'"),
        ({"lr": 1, "eager": False}, "Unknown argument 'lr'.*pass it as config"),
        ({"mode": "ofline", "eager": False}, "Unknown mode 'ofline'. Use"),
        ({"mode": "online", "offline": True}, "contradicts"),
        ({"watch_model": "grads"}, "watch_model cannot be 'grads'. Give"),
        *(({name: "false"}, f"{name} cannot be 'false'. Give True") for name in ("eager", "per_core", "defer_metrics")),
        ({"watch_model": ["all"]}, "watch_model cannot be"),
        ({"resume_from_checkpoint": True}, "resume_from_checkpoint cannot be True. Give the path"),
        ({"tags": 3.5}, "tags cannot be 3.5"),
        ({"watch_log_freq": 0}, "watch_log_freq cannot be"),
    ],
)
def test_a_bad_argument_names_the_cause_and_the_cure(here, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        XlaSafeWandbLogger(**arguments)
    assert read_runs(here) == []


@pytest.mark.parametrize("eager", [True, False])
def test_a_missing_key_fails_before_any_worker_starts(online, monkeypatch, eager):
    monkeypatch.delenv("WANDB_API_KEY")
    with (
        mock.patch("torch.multiprocessing.start_processes") as start,
        pytest.raises(wandb.errors.UsageError, match="no API key.*wandb login.*offline=True"),
    ):
        common.trainer(XlaSafeWandbLogger(eager=eager), "ddp_spawn").fit(common.Regression())
    assert start.call_count == 0


def test_a_remote_save_dir_is_kept_for_checkpoints(here):
    import fsspec

    with XlaSafeWandbLogger(save_dir="memory://bucket/x", project="p") as logger:
        common.trainer(logger, enable_checkpointing=True).fit(common.Regression())
    assert fsspec.filesystem("memory").glob(f"/bucket/x/p/{logger.version}/checkpoints/*.ckpt")
    assert [path.name for path in here.iterdir()] == ["wandb"] and read_run(here).series("tag") == common.tags(4)


def test_dir_and_the_home_folder_are_honoured(here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    XlaSafeWandbLogger(dir="~/é").finish()
    assert len(read_runs(here / "é")) == 1


def test_init_after_the_logger_was_used_warns(here):
    run = XlaSafeWandbLogger().experiment
    assert wandb.init() is run  # nothing was ignored, so nothing is said
    with pytest.warns(LoggingWarning, match="ignored its arguments.*before the logger is first used"):
        wandb.init(name="mine")


def test_init_after_a_lazy_constructor_is_adopted(here):
    logger = XlaSafeWandbLogger(eager=False)
    wandb.init(name="mine")
    common.trainer(logger).fit(common.Regression())
    wandb.finish()
    assert (read_run(here).name, read_run(here).series("tag")) == ("mine", common.tags(4))


@pytest.mark.parametrize("eager", [True, False])
def test_fast_dev_run_leaves_an_empty_run_unless_lazy(here, eager):
    with XlaSafeWandbLogger(eager=eager) as logger:
        common.trainer(logger, fast_dev_run=True).fit(common.Regression())
    assert [run.history for run in read_runs(here)] == ([[]] if eager else [])


def test_nothing_raises_after_finish(here):
    logger = XlaSafeWandbLogger()
    run = logger.experiment
    logger.finish(3)
    logger.finish()
    print("after the end")
    with pytest.warns(LoggingWarning, match="has been finished") as caught:
        logger.log_metrics({"a": 1})
        run.log({"a": 1})
        logger.log_hyperparams({"a": 1})
        logger.experiment.summary["a"] = 1
    assert len(caught) == 1 and logger.version == logger.experiment.id == run.id and wandb.run is None
    assert (read_run(here).history, read_run(here).exit_code) == ([], 3)


def test_the_context_manager_fails_the_run_on_an_exception(here):
    with pytest.raises(KeyError), XlaSafeWandbLogger():
        raise KeyError("boom")
    assert read_run(here).exit_code == 1


def test_the_callback_is_added_and_may_be_added_again(here):
    with XlaSafeWandbLogger(watch_model="gradients", watch_log_freq=2) as logger:
        trainer = common.trainer(logger, callbacks=[XlaRankCallback()])
        trainer.fit(common.Regression())
    assert sum(isinstance(callback, XlaRankCallback) for callback in trainer.callbacks) == 2
    assert [step for step, _ in read_run(here).series("gradients/linear.bias")] == [1, 3]


def test_a_forked_child_is_disarmed_without_attaching(tmp_path):
    job = Job(tmp_path, "forked_children.py").wait()
    assert [note["run"] for note in job.notes("child")] == [None] * 2 and job.notes("_attach") == []
    assert [(note["id"], note["config"]) for note in job.notes("child")] == [(job.run().id, {"seed": 7})] * 2
    assert "Traceback" not in job.output and job.run().series("tag") == common.tags(2)
    assert job.run().exit_code == 0  # though a child's was 1


@pytest.mark.slow
def test_sync_tensorboard_from_a_worker(tmp_path, server):
    Job(tmp_path, "fit.py", "--setup", "ddp_spawn", "--tensorboard", env=server.env, cold=True).wait()
    (run,) = server.runs
    assert [row for row in run.history if STEP in row] == []
    assert run.series("from_tensorboard", "global_step") == [(7, 1)]


def test_the_media_methods_have_their_names_for_decorators_that_read_them(here):
    names = ["log_table", "log_text", "log_image", "log_audio", "log_video"]
    logger = XlaSafeWandbLogger(eager=False)
    assert [getattr(logger, name).__name__ for name in names] == names
