"""What scripts, subclasses and other libraries rely on in the stock logger."""

import copy
import pickle
import subprocess
import sys
from unittest import mock

import common
import optuna
import pytest
import wandb
from differential import Script, compare
from harness import Job
from hydra.utils import instantiate
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.tuner import Tuner
from omegaconf import OmegaConf

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run, read_runs
from lightning_wandb_xla.util.log import LoggingWarning


def fit(logger, model=None, **kwargs):
    trainer = common.trainer(logger, **kwargs)
    trainer.fit(model or common.Regression())
    return trainer


# _wandb_init


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"entity": "team", "group": "g", "tags": ("t",), "version": "v", "config": {"a": 1}, "resume": "never"},
        dict.fromkeys(("entity", "group", "job_type", "tags", "notes", "mode", "config", "save_dir")),
    ],
)
def test_wandb_init_holds_what_the_stock_loggers_holds(here, arguments):
    assert XlaSafeWandbLogger(**arguments, eager=False)._wandb_init == WandbLogger(**arguments)._wandb_init


def test_wandb_init_is_what_creates_the_run(here):
    with XlaSafeWandbLogger(group="g", eager=False) as logger:
        logger._wandb_init.update(project="q", dir="elsewhere", id="chosen", group=None)
        fit(logger)
    run = read_run("elsewhere")
    assert (run.project, run.id, run.group) == ("q", "chosen", "")


@pytest.mark.parametrize("way", ["_wandb_init", "wandb.init"])
def test_later_labels_and_config_are_applied_and_anything_else_warns(here, way):
    later = {"name": "late", "tags": ["t"], "notes": "n", "config": {"a": 1}, "project": "q"}
    with XlaSafeWandbLogger(project="p") as logger:
        with pytest.warns(LoggingWarning, match=r"cannot change its project\. .*eager=False"):
            (wandb.init if way == "wandb.init" else logger._wandb_init.update)(**later)
            fit(logger)
        assert logger.experiment.name == "late"
    run = read_run(here)
    assert (run.name, run.tags, run.notes, run.config, run.project) == ("late", ["t"], "n", {"a": 1, "lr": 0.1}, "p")


# _experiment, and subclasses


def test_experiment_is_none_until_it_is_used(here):
    logger = XlaSafeWandbLogger()
    assert logger._experiment is None
    fit(logger)
    assert logger._experiment is logger.experiment is wandb.run
    logger._experiment.finish()
    assert read_run(here).exit_code == 0


def test_experiment_is_the_run_once_it_is_given_or_watches(here):
    logger = XlaSafeWandbLogger()
    logger.watch(common.Regression())
    assert logger._experiment is wandb.run is not None
    with wandb.init(reinit="create_new") as run:
        assert XlaSafeWandbLogger(experiment=run)._experiment is run


def test_experiment_can_be_assigned(here):
    logger = XlaSafeWandbLogger(id="first")
    logger.log_metrics({"a": 1})
    wandb.finish()
    logger._experiment = wandb.init(id="second")
    logger.log_metrics({"a": 2})
    wandb.finish()
    logger._experiment, logger._wandb_init["id"] = None, "third"
    logger.log_metrics({"a": 3})
    wandb.finish()
    assert {run.id: run.summary["a"] for run in read_runs(here)} == {"first": 1, "second": 2, "third": 3}


def subclass_calls(base, log_model):
    calls = []

    class Mine(base):
        @property
        def experiment(self):
            calls.append("experiment")
            return super().experiment

        def _scan_and_log_checkpoints(self, callback):
            calls.append("scan")

    logger = Mine(save_dir=base.__name__, log_model=log_model)
    logger.log_metrics({"a": 1})
    calls.append("logged")
    logger.log_hyperparams({"a": 1})
    calls.append("configured")
    fit(logger, max_epochs=2, enable_checkpointing=True)
    wandb.finish()
    return calls


@pytest.mark.parametrize("log_model", [True, "all"])
def test_a_subclass_is_called_when_the_stock_logger_would_call_it(here, log_model):
    stock = subclass_calls(WandbLogger, log_model)
    assert subclass_calls(XlaSafeWandbLogger, log_model) == stock and "scan" in stock
    assert read_run("XlaSafeWandbLogger").artifacts == []


# Arguments


def test_without_a_save_dir_the_trainer_and_the_environment_decide(here, monkeypatch):
    (here / "ambient").mkdir()
    monkeypatch.setenv("WANDB_DIR", "ambient")
    with XlaSafeWandbLogger(save_dir=None, id="run") as logger:
        fit(logger, default_root_dir="root", enable_checkpointing=True)
    assert list(here.glob("root/lightning_logs/run/checkpoints/*.ckpt")) and read_run("ambient").id == "run"


def test_none_is_accepted_for_every_argument(here):
    with XlaSafeWandbLogger(*[None] * 13, **dict.fromkeys(("tags", "mode", "config", "settings", "resume"))) as logger:
        fit(logger, enable_checkpointing=True)
    assert read_run(here).series("tag") == common.tags(4)


def test_log_model_best_trains_and_warns(here):
    with pytest.warns(LoggingWarning, match="log_model='best'.*no checkpoint is uploaded"):
        logger = XlaSafeWandbLogger(log_model="best")
    with logger:
        fit(logger, enable_checkpointing=True)
    assert (read_run(here).series("tag"), read_run(here).artifacts) == (common.tags(4), [])


# Mocks


def calls_under_a_mock(kind, way):
    run = mock.MagicMock(id="abc")
    module = mock.MagicMock(run=None, **{"init.return_value": run})
    module.sdk.lib.RunDisabled = module.wandb_run.Run = type("Run", (), {})
    modules = {"wandb": module, "wandb.sdk.lib": module.sdk.lib, "wandb.wandb_run": module.wandb_run}
    with pytest.MonkeyPatch.context() as patch:
        if way == "module":
            for name, value in modules.items():
                patch.setitem(sys.modules, name, value)
        elif way != "experiment":
            patch.setattr(wandb, "init", module.init if way == "init" else lambda **arguments: run)
        logger = kind(project="p", entity=None, experiment=run if way == "experiment" else None)
        fit(logger)
        logger.log_table("table", ["a"], [[1]])
    assert logger.experiment is run and logger.version == "abc"
    return module.init.call_args_list, [call[0] for call in run.mock_calls], run.log.call_args_list[:-1]


@pytest.mark.parametrize("way", ["init", "function", "module", "experiment"])
def test_a_mock_gets_the_stock_loggers_calls_with_no_key_and_no_real_run(online, monkeypatch, way):
    monkeypatch.delenv("WANDB_API_KEY")
    stock_init, stock_names, stock_rows = calls_under_a_mock(WandbLogger, way)
    init, names, rows = calls_under_a_mock(XlaSafeWandbLogger, way)
    assert (init, rows) == (stock_init, stock_rows) and len(rows) == 5
    assert [name for name in names if "__" not in name] == [name for name in stock_names if "__" not in name]
    assert online.runs == read_runs(".") == []


# Labels, config and summary


def test_labels_config_and_summary_work_on_every_rank(tmp_path):
    job = Job(tmp_path, "relabelled_in_a_worker.py").wait()
    run = job.run()
    assert (run.name, run.tags, run.notes) == ("new-0", ["given", "0"], "by 0")
    assert (run.config, run.summary["rank"]) == ({"given": 1, "lr": 0.1, "rank": 0}, 0)
    assert sorted(note["read"] for note in job.notes("rank")) == [
        [f"new-{rank}", ["given", str(rank)], f"by {rank}", 1, rank, rank] for rank in range(2)
    ]


def test_labels_config_and_summary_work_before_the_run_exists(here, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")  # Until a strategy speaks, another process may be the writer.
    with XlaSafeWandbLogger(name="old", tags=["given"], config={"given": 1}) as logger:
        run = logger.experiment
        run.name, run.notes = run.name + "-new", "n"
        run.tags += ("t",)
        run.config["twice"] = 2 * run.config["given"]
        run.summary["best"] = 3
        assert (run.name, run.tags, run.config.twice, run.summary["best"]) == ("old-new", ("given", "t"), 2, 3)
        assert read_runs(here) == []
        fit(logger)
    run = read_run(here)
    assert (run.name, run.tags, run.notes, run.summary["best"]) == ("old-new", ["given", "t"], "n", 3)
    assert run.config == {"given": 1, "twice": 2, "lr": 0.1}


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_module_that_keeps_the_config_can_be_copied(here, copied):
    with XlaSafeWandbLogger(config={"depth": 3}):
        model = common.Regression()
        model.config = wandb.config
        config = copied(model).config
        config.width = config.depth + 1
    assert read_run(here).config == {"depth": 3, "width": 4}


# Tuners


@pytest.mark.parametrize(
    ("error", "asked", "code"), [(optuna.TrialPruned, None, 0), (KeyError, 0, 0), (KeyError, None, 1)]
)
def test_a_pruned_trial_and_finish_0_leave_no_failure(here, error, asked, code):
    class Stopping(common.Regression):
        def on_train_epoch_end(self):
            raise error

    logger = XlaSafeWandbLogger(tags=["mine"])
    with pytest.raises(error):
        fit(logger, Stopping())
    logger.finish(asked)
    run = read_run(here)
    assert (run.exit_code, "failed" in run.tags, "failure" in run.summary) == (code, bool(code), bool(code))
    assert run.series("tag") == common.tags(4) and "mine" in run.tags


@pytest.mark.parametrize("how", ["watch", "watch_model"])
@pytest.mark.parametrize(
    ("search", "arguments"),
    [("lr_find", {"num_training": 6, "update_attr": False}), ("scale_batch_size", {"max_trials": 2})],
)
def test_the_tuner_mutes_watch(here, how, search, arguments):
    model = common.Regression()
    model.batch_size = 2
    with XlaSafeWandbLogger(watch_model="all" if how == "watch_model" else None, watch_log_freq=1) as logger:
        if how == "watch":
            logger.watch(model, "all", log_freq=1)
        trainer = common.trainer(logger)
        getattr(Tuner(trainer), search)(model, **arguments)
        trainer.fit(model)
    run = read_run(here)
    assert [step for step, _ in run.series("gradients/linear.bias")] == [0, 1, 2, 3]
    assert run.series("tag") == common.tags(4) and (run.exit_code, run.tags) == (0, [])


# OmegaConf and Hydra


def test_omegaconf_values_are_resolved(here):
    cfg = OmegaConf.create({"n": 2, "deep": {"same": "${n}"}, "tags": ["t${n}"], "broken": "${nowhere}"})
    with XlaSafeWandbLogger(tags=cfg.tags, config={"given": cfg.deep}) as logger:
        logger.log_hyperparams(cfg.deep)
        logger.log_hyperparams({"nested": [cfg.deep]})
        logger.log_hyperparams(cfg)
        logger.log_metrics({"row": cfg.deep})
    run = read_run(here)
    assert (run.tags, run.summary["row"]) == (["t2"], {"same": 2})
    assert run.config == {
        **{"given": {"same": 2}, "same": 2, "nested": [{"same": 2}]},
        **{"n": 2, "deep": {"same": 2}, "tags": ["t2"], "broken": "${nowhere}"},
    }


def test_hydra_instantiates_the_logger(here):
    target = {"_target_": "lightning_wandb_xla.XlaSafeWandbLogger", "settings": {"silent": True}}
    cfg = OmegaConf.create({"n": 2, "logger": {**target, "name": "${n}", "tags": ["t${n}"], "config": {"n": "${n}"}}})
    with instantiate(cfg.logger) as logger:
        fit(pickle.loads(pickle.dumps(logger)))
    run = read_run(here)
    assert (run.name, run.tags, run.config, run.series("tag")) == ("2", ["t2"], {"n": 2, "lr": 0.1}, common.tags(4))


def test_each_job_of_a_multirun_has_its_own_run_in_its_own_folder(tmp_path):
    job = Job(
        tmp_path, "hydra_multirun.py", "--multirun", "+lr=0.1,0.2", "hydra.job.chdir=true", "hydra.sweep.dir=out"
    ).wait()
    for number, lr in enumerate((0.1, 0.2)):
        run = job.run(f"out/{number}")
        assert (run.config, run.series("tag"), run.exit_code) == ({"lr": lr}, common.tags(4), 0)


@pytest.mark.slow
def test_none_of_these_libraries_is_a_dependency(here):
    hidden = "import sys; sys.modules.update(dict.fromkeys(['omegaconf', 'hydra', 'optuna']))"
    use = "from lightning_wandb_xla import XlaSafeWandbLogger as L; L(config={'a': [1]}).log_hyperparams({'b': 2})"
    subprocess.run([sys.executable, "-c", f"{hidden}; {use}"], check=True)
    assert read_run(here).config == {"a": [1], "b": 2}


# Accelerate. It keeps its state for the life of a process, so these compare two jobs.

ACCELERATOR = """
os.environ["USE_TORCH_XLA"] = "0"
import warnings
from accelerate import Accelerator
from lightning_wandb_xla.accelerate import XlaSafeWandbTracker
accelerator = Accelerator(cpu=True, log_with="wandb" if Logger is WandbLogger else XlaSafeWandbTracker({}))
"""


def test_the_tracker_logs_what_accelerates_own_logs(tmp_path):
    source = """
given = {"dir": "out", "name": "n", "tags": ["t"], "group": "g", "config": {"a": 1}}
accelerator.init_trackers("p", config={"b": 2}, init_kwargs={"wandb": given})
tracker = accelerator.get_tracker("wandb")
tracker.run is tracker.tracker is wandb.run
accelerator.log({"loss": 0.5}, step=1, log_kwargs={"wandb": {"commit": False}})
tracker.log_table("table", columns=["a"], data=[[1]], step=1)
tracker.log_images({"images": [np.zeros((4, 4, 3), np.uint8)] * 2}, step=2)
accelerator.end_training()
"""
    assert compare(tmp_path, Script(ACCELERATOR.format("") + source)) == {}
    run = read_run(tmp_path / "ours/work/out")
    assert (run.project, run.name, run.config, len(run.history)) == ("p", "n", {"a": 1, "b": 2}, 2)


def test_a_tracker_that_has_its_run_takes_the_labels_and_warns_of_the_rest(tmp_path):
    source = """
with warnings.catch_warnings(record=True) as caught:
    accelerator.init_trackers("q", init_kwargs={"wandb": {"name": "n", "group": "g", "config": {"b": 2}}})
warned = any("init_trackers() cannot change its group." in str(one.message) for one in caught)
warned
"""
    assert compare(tmp_path, Script(ACCELERATOR.format("'p'") + source)) == {
        "runs/0/project": ("q", "p"),
        "runs/0/group": ("g", ""),
        "warned": (False, True),
    }


class Doubling(WandbLogger):
    def log_metrics(self, metrics, step=None):
        super().log_metrics({key: 2 * value for key, value in metrics.items()}, step)

    def log_hyperparams(self, params):
        super().log_hyperparams({**params, "doubled": True})


class Adding(XlaSafeWandbLogger):
    def log_metrics(self, metrics, step=None):
        super().log_metrics({key: value + 1 for key, value in metrics.items()}, step)


@pytest.mark.parametrize(
    ("bases", "value"),
    [
        ((XlaSafeWandbLogger, Doubling), 6),
        ((Doubling, XlaSafeWandbLogger), 6),
        ((Adding, Doubling), 8),
        ((Doubling, Adding), 7),
    ],
)
def test_ours_works_beside_another_subclass_of_the_stock_logger(here, bases, value):
    with type("Both", bases, {})(per_core=True) as logger:
        logger.log_hyperparams({"lr": 1})
        logger.log_metrics({"a": 3}, 0)
    run = read_run(here)
    assert run.series("a") == run.series("per_core/a/0") == [(0, value)] and run.config == {"lr": 1, "doubled": True}
