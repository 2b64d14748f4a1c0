"""Several loggers in one process, and sweeps."""

import copy
import gc
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import common
import psutil
import pytest
import wandb
from harness import Job, until, xla
from internals import session_of

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client import arguments
from lightning_wandb_xla.session import stage
from lightning_wandb_xla.testing import read_run, read_runs


class Fold(common.Regression):
    def on_train_start(self):
        wandb.log({"plain": self.logger.experiment.name})
        print(f"training {wandb.run.name}")
        self.ended = sorted(run.name for run in read_runs(".") if run.exit_code is not None)


@pytest.mark.parametrize("make", [list, iter], ids=["up-front", "one-by-one"])
def test_each_logger_is_its_own_run(here, monkeypatch, make):
    """An earlier run ends once there are too many, unless the script still has its logger."""
    monkeypatch.setattr(stage, "MOST_IDLE", 2)
    names = [f"fold{i}" for i in range(5)]
    for i, logger in enumerate(make(XlaSafeWandbLogger(name, name) for name in names)):
        common.trainer(logger).fit(model := Fold())
        assert model.ended == (names[: max(0, i - 2)] if make is iter else [])
    wandb.teardown()
    for name in names:
        run = read_run(name)
        assert (run.series("tag"), run.summary["plain"], run.exit_code) == (common.tags(4), name, 0)
        assert [line for line in run.console if line.startswith("training")] == [f"training {name}"]


def test_a_result_after_the_loop_reaches_its_own_run(online, monkeypatch):
    monkeypatch.setattr(stage, "MOST_IDLE", 0)
    writes = {
        "row": lambda logger, run: logger.log_metrics({"result": 1}),
        "summary": lambda logger, run: logger.experiment.summary.update({"result": 1}),
        "row of a held run": lambda logger, run: run.log({"result": 1}),
        "summary of a held run": lambda logger, run: run.summary.update({"result": 1}),
        "last": lambda logger, run: wandb.log({"result": 1}),
    }
    folds = []
    for name in writes:
        common.trainer(logger := XlaSafeWandbLogger(name), limit_val_batches=0).fit(common.Regression())
        folds.append((logger, logger.experiment))
    assert [run.exit_code for run in online.runs[:-1]] == [None] * 4
    for write, fold in zip(writes.values(), folds, strict=True):
        write(*fold)
    wandb.teardown()
    found = [(run.name, run.summary.get("result"), run.series("tag"), run.exit_code) for run in online.runs]
    assert found == [(name, 1, common.tags(4), 0) for name in writes]


def test_trials_on_threads_each_keep_their_own_run(here):
    """Each logs its result only once the other has begun, and ended, a later stage."""
    turns = [threading.Event() for _ in range(4)]

    def trial(index):
        turns[index].wait()
        common.trainer(XlaSafeWandbLogger(f"trial{index}")).fit(common.Regression())
        turns[index + 1].set()
        turns[index + 2].wait()
        wandb.log({"result": index})
        for _ in range(2):  # the second must not end the other's
            wandb.finish()
        turns[3].set()

    turns[0].set()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(trial, range(2)))
    wandb.teardown()
    found = sorted((run.name, run.summary["result"], run.exit_code) for run in read_runs(here))
    assert found == [("trial0", 0, 0), ("trial1", 1, 0)]


@pytest.mark.parametrize("count", [25, pytest.param(1000, marks=[pytest.mark.release, pytest.mark.timeout(3000)])])
def test_trials_that_drop_their_loggers_do_not_pile_up(here, caplog, count):
    caplog.set_level(logging.ERROR, "wandb")
    held = []
    for trial in range(count):
        logger = XlaSafeWandbLogger(settings={"silent": True})
        logger.cycle = logger  # as through a Trainer
        if trial % 2:  # the others are pruned before they log
            logger.log_metrics({"a": 1})
            logger.finalize("success")
        held.append((threading.active_count(), psutil.Process().num_fds()))
    assert sum(run.exit_code is None for run in read_runs(here)) == stage.MOST_IDLE + 1
    assert all(late <= early + 3 for early, late in zip(held[stage.MOST_IDLE + 1], held[-1], strict=True))


def test_an_earlier_run_keeps_its_metric_definitions_and_its_steps(online, monkeypatch):
    monkeypatch.setattr(stage, "MOST_IDLE", 0)
    first = XlaSafeWandbLogger()
    first.experiment.define_metric("val", summary="min")
    first.log_metrics({"val": 1.0}, 3)
    XlaSafeWandbLogger().log_metrics({"a": 1})
    first.experiment.log({"val": 2.0, "score": 0.5})
    first.finish()
    assert online.runs[0].summary["val"] == {"min": 1} and online.runs[0].series("score") == [(3, 0.5)]


def test_the_scripts_own_init_gets_a_new_run_and_leaves_an_earlier_loggers_open(here):
    first = XlaSafeWandbLogger(id="first")
    first.log_metrics({"a": 1}, 0)
    XlaSafeWandbLogger(id="second").finish()
    with wandb.init(id="own") as run:
        assert run.id == "own" and wandb.run is run
    first.log_metrics({"a": 2}, 1)
    wandb.teardown()
    assert {run.id: run.series("a") for run in read_runs(here)} == {"first": [(0, 1), (1, 2)], "second": [], "own": []}


def test_a_second_logger_on_the_same_run_turns_nothing_off(here):
    with XlaSafeWandbLogger(health=True, per_core=True, stall_timeout=600) as logger:
        XlaSafeWandbLogger(experiment=logger.experiment, prefix="extra").log_metrics({"a": 1})
        assert session_of(logger).options.stall_timeout == 600
        common.trainer(logger).fit(common.Regression())
    run = read_run(here)
    assert all(run.series(key) for key in ("extra-a", "per_core/tag/0", "health/step_time"))


def test_a_shallow_copy_starts_no_second_watcher(here):
    with XlaSafeWandbLogger() as logger:
        logger.watch(model := common.Regression(), log_freq=2)
        common.trainer(copy.copy(logger)).fit(model)
        assert len(session_of(logger).watches().of_this_rank()) == 1
    assert [step for step, _ in read_run(here).series("gradients/linear.bias")] == [1, 3]


def test_an_earlier_fold_can_still_be_tested(online, monkeypatch):
    monkeypatch.setattr(stage, "MOST_IDLE", 0)
    trainers = [common.trainer(XlaSafeWandbLogger()) for _ in range(2)]
    for trainer in trainers:
        trainer.fit(common.Regression())
    for trainer in trainers:
        trainer.test(trainer.lightning_module, verbose=False)
        trainer.logger.finish()
    assert [(len(run.series("tag")), len(run.series("test")), run.exit_code) for run in online.runs] == [(4, 1, 0)] * 2


@pytest.mark.parametrize("tags", [None, ["given"]])
def test_a_resumed_run_no_longer_shows_its_failure(online, tags):
    with pytest.raises(ZeroDivisionError), XlaSafeWandbLogger(id="job", tags=tags):
        raise ZeroDivisionError
    assert "failure" in online.runs[0].summary
    XlaSafeWandbLogger(id="job", tags=tags).finish()
    assert "failure" not in online.runs[0].summary and "failed" not in online.runs[0].tags


def test_a_resumed_run_keeps_the_scripts_own_failure_key(online):
    with XlaSafeWandbLogger(id="job") as logger:
        logger.experiment.summary["failure"] = "none so far"
    XlaSafeWandbLogger(id="job").finish()
    assert (online.runs[0].summary["failure"], online.runs[0].tags) == ("none so far", [])


def test_a_logger_that_names_an_open_run_shares_it(here):
    for _ in range(2):
        common.trainer(XlaSafeWandbLogger(id="cell")).fit(common.Regression())
    wandb.finish()
    assert read_run(here).series("tag") == common.tags(4) * 2


@pytest.mark.parametrize("explicit", [False, True])
def test_the_users_run_is_adopted_and_left_open(here, explicit):
    with wandb.init(name="mine", reinit="create_new" if explicit else None) as run:
        for _ in range(2):
            with XlaSafeWandbLogger(experiment=run if explicit else None) as logger:
                common.trainer(logger).fit(common.Regression())
        run.log({"later": 1})
    wandb.teardown()  # in older releases, wandb's own finish returns before the file is whole
    found = read_run(here)
    assert (found.series("tag"), found.summary["later"], found.exit_code) == (common.tags(4) * 2, 1, 0)


@pytest.mark.parametrize("order", [(True, False), (False, True)])
def test_each_logger_gets_the_mode_that_it_asked_for(online, monkeypatch, order):
    monkeypatch.delenv("WANDB_MODE")
    for offline in order:
        XlaSafeWandbLogger(id=f"offline-{offline}", offline=offline).finish()
    assert [run.id for run in online.runs] == ["offline-False"]
    assert [run.id for run in read_runs(".") if run.path.name.startswith("offline")] == ["offline-True"]


def test_fifty_loggers_leave_nothing_behind(here, caplog):
    caplog.set_level(logging.ERROR, "wandb")  # pytest keeps every record

    def one():
        with XlaSafeWandbLogger(settings={"silent": True}) as logger:
            logger.log_metrics({"a": 1})
        return weakref.ref(session_of(logger))

    def held():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds()

    one()
    before = held()
    objects = len(gc.get_objects())
    recorders = [one() for _ in range(50)]
    until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 10)
    grown = len(gc.get_objects()) - objects
    assert [ref() for ref in recorders] == [None] * 50 and grown < 50 * 15  # a run is many hundreds of objects


@pytest.mark.parametrize(("setup", "layout", "cores"), [xla("tpu", "2x2", 4, slow=True), ("ddp_fork", None, 2)])
def test_each_trial_of_an_agent_is_one_run(tmp_path, server, setup, layout, cores):
    job = Job(tmp_path, "sweep_agent.py", setup, layout=layout, env=server.env).wait()
    found = [(run.id, run.sweep, run.config["lr"], run.series("tag"), run.exit_code) for run in server.runs]
    assert found == [(id, "sweep", lr, common.tags(4), 0) for id, lr in (("trial2", 0.01), ("trial1", 0.02))]
    assert [note["lr"] for note in job.notes("core")] == [[0.01] * 2] * cores + [[0.02] * 2] * cores


@pytest.mark.parametrize("finishes", [True, False])
@pytest.mark.parametrize("own_init", [True, False])
def test_folds_in_a_trial_each_get_a_run(online, monkeypatch, finishes, own_init):
    """With the variables that an agent gives to a trial. The trial's own run, which the sweep reads, is the first."""
    monkeypatch.setattr(arguments, "_first_ids", {})
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    own = own_init and wandb.init(name="whole")
    for fold in range(2):
        common.trainer(logger := XlaSafeWandbLogger(name=f"fold{fold}", id=f"id{fold}")).fit(common.Regression())
        if finishes:
            logger.finish()
    if own:
        own.finish()
    wandb.teardown()
    first = [("trial", "whole", "sweep", 0), ("id0", "fold0", "", 4)] if own_init else [("trial", "fold0", "sweep", 4)]
    found = [(run.id, run.name, run.sweep, len(run.series("tag"))) for run in online.runs]
    assert found == [*first, ("id1", "fold1", "", 4)]


def test_every_ddp_rank_reads_the_sweeps_config(tmp_path, server):
    """With the variables that ``wandb agent`` gives to each trial's process."""
    (tmp_path / "trial.yaml").write_text("wandb_version: 1\nlr:\n  value: 0.03\n")
    env = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial", "WANDB_SWEEP_PARAM_PATH": str(tmp_path / "trial.yaml")}
    job = Job(tmp_path, "fit.py", "--setup", "ddp", "--logger", '{"id": "ignored"}', env=server.env | env).wait()
    assert [(run.id, run.sweep, run.config["lr"]) for run in server.runs] == [("trial", "sweep", 0.03)]
    assert [(note["id"], note["config"]["lr"], note["plain"]["lr"]) for note in job.notes("core")] == [
        ("trial", 0.03, 0.03)
    ] * 2


@pytest.mark.parametrize(
    ("ending", "code", "last"),
    [("os.kill(os.getpid(), 15); time.sleep(99)", -15, (143, True)), ("wandb.finish(); 1 / 0", 1, (0, False))],
)
def test_how_the_script_ends_is_no_concern_of_its_earlier_folds(tmp_path, ending, code, last):
    (script := tmp_path / "folds.py").write_text(
        "import os, time, wandb, lightning_wandb_xla as x\n"
        f"for name in 'ab': x.XlaSafeWandbLogger(name).log_metrics({{'a': 1}})\n{ending}"
    )
    runs = Job(tmp_path, script).wait(code).runs
    assert {run.name: (run.exit_code, run.preempted) for run in runs} == {"a": (0, False), "b": last}


def test_a_logger_is_not_finished_while_another_thread_constructs_it(here, monkeypatch):
    monkeypatch.setattr(stage, "MOST_IDLE", 0)
    offer = stage.offer

    def construct_another_first(session):
        monkeypatch.setattr(stage, "offer", offer)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: XlaSafeWandbLogger(save_dir="other").finish()).result()
        offer(session)

    monkeypatch.setattr(stage, "offer", construct_another_first)
    with XlaSafeWandbLogger(save_dir="first") as logger:
        logger.log_metrics({"a": 1}, 0)
    assert read_run("first").series("a") == [(0, 1)]
