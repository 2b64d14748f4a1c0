"""``watch`` off XLA. The tests in ``deferred_reads`` cover it on XLA."""

import copy
import pickle
import sys

import common
import lightning as L
import pytest
import torch
import wandb
from harness import STEP, Job
from histogram_cases import assert_matches_numpy, cases
from internals import session_of
from lightning.pytorch.loggers import WandbLogger
from torch import nn

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run
from lightning_wandb_xla.util.log import LoggingWarning
from lightning_wandb_xla.watch import histogram


@pytest.mark.parametrize("chunk", [histogram.CHUNK, 1000])
def test_counts_agree_with_numpy(monkeypatch, chunk):
    monkeypatch.setattr(histogram, "CHUNK", chunk)
    for tensor in cases():
        assert_matches_numpy(histogram.stats(tensor).as_row("k", "n"), "k", "n", tensor)


def loop(logger, model, optimizer, steps=2, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(common.X).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        logger.log_metrics({"tag": 100.0 * step}, step)


def test_keys_and_histograms_equal_the_stock_loggers(here):
    for kind in (WandbLogger, XlaSafeWandbLogger):
        torch.manual_seed(0)
        logger, model = kind(save_dir=kind.__name__), nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
        logger.watch(model, "all", 2)
        loop(logger, model, torch.optim.SGD(model.parameters(), lr=0))
        wandb.finish()
    stock, ours = read_run("WandbLogger"), read_run("XlaSafeWandbLogger")
    keys = [key for key in stock.history[1] if "/" in key and key != STEP]
    assert len(keys) == 8 and len(ours.history) == 2 and ours.summary["graph_0"]["_type"] == "graph-file"
    for key in keys:
        theirs, mine = stock.history[1][key], ours.history[1][key]
        if len(set(theirs["bins"])) == 1:  # older releases give a constant tensor a bin of no width
            theirs["bins"] = [theirs["bins"][0] - 0.5, theirs["bins"][0] + 0.5]
        assert mine == {**theirs, "bins": pytest.approx(theirs["bins"], abs=1e-6)}


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused, self.frozen = nn.Linear(4, 4), nn.Linear(1, 1), nn.Linear(4, 4).requires_grad_(False)
        self.tied = nn.Linear(4, 4, bias=False)
        self.tied.weight = self.used.weight
        self.table, self.empty = nn.Embedding(50, 4, sparse=True), nn.Parameter(torch.empty(0))

    def forward(self, x):
        return self.tied(self.frozen(self.used(x))) + self.table(torch.tensor(3))


def test_frozen_unused_tied_sparse_and_empty_parameters(here):
    with XlaSafeWandbLogger() as logger:
        logger.watch(model := Awkward(), "all", 1)
        loop(logger, model, torch.optim.SGD(model.parameters(), lr=0.1), steps=1)
        assert pickle.loads(pickle.dumps(model)).state_dict().keys() == copy.deepcopy(model).state_dict().keys()
    (row,) = read_run(here).history
    parameters = {name: parameter for name, parameter in model.named_parameters() if name != "empty"}
    gradients = {name: parameters[name].grad for name in ("used.weight", "used.bias", "table.weight")}
    for kind, tensors in (("parameters", parameters), ("gradients", gradients)):
        assert {key.split("/")[1] for key in row if key.startswith(f"{kind}/")} == set(tensors)
        for name, tensor in tensors.items():
            assert_matches_numpy(row, kind, name, tensor)


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_unscaled(here, fused):
    model = nn.Linear(4, 1)
    (expected,) = torch.autograd.grad(model(common.X).square().mean(), model.weight)
    with XlaSafeWandbLogger() as logger:
        logger.watch(model, log_freq=1)
        loop(logger, model, torch.optim.Adam(model.parameters(), fused=fused), 1, torch.amp.GradScaler("cpu"))
    assert_matches_numpy(read_run(here).history[0], "gradients", "weight", expected)


def test_log_freq_counts_optimizer_steps_though_forward_is_never_called(here):
    with XlaSafeWandbLogger() as logger:
        logger.watch(model := common.Regression(), "all", 2)
        common.trainer(logger, max_epochs=2, accumulate_grad_batches=2).fit(model)
    run = read_run(here)
    assert [[step for step, _ in run.series(f"{kind}/linear.bias")] for kind in ("gradients", "parameters")] == [
        [1, 3]
    ] * 2


def test_fabric_and_a_second_model(here):
    with XlaSafeWandbLogger() as logger:
        fabric = L.Fabric(accelerator="cpu", devices=1, loggers=logger)
        for model in (nn.Linear(4, 1), nn.Linear(4, 1)):
            model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
            logger.watch(model, log_freq=2)
            loop(logger, model, optimizer)
    run = read_run(here)
    assert [[step for step, _ in run.series(f"gradients/{name}")] for name in ("weight", "graph_1weight")] == [[1], [1]]


def test_wandbs_own_watch_and_unwatch_come_to_us(here):
    with XlaSafeWandbLogger() as logger:
        wandb.watch(model := nn.Linear(4, 1), log_freq=1)
        loop(logger, model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
        logger.experiment.unwatch(model)
        loop(logger, model, optimizer)
    assert [step for step, _ in read_run(here).series("gradients_norm/weight")] == [0, 1]


def test_a_container_that_only_a_copy_of_the_logger_holds(here):
    with XlaSafeWandbLogger() as logger:
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1, bias=False))
        logger.watch(model[1:], log_freq=1)
        logger, model = pickle.loads(pickle.dumps((logger, model)))
        loop(logger, model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert [step for step, _ in read_run(here).series("gradients/1.weight")] == [0, 1]


@pytest.mark.slow
def test_a_model_with_more_tensors_than_fit_in_a_row_or_the_summary(online):
    model = nn.ParameterList(torch.randn(7000, 64).unbind())
    with XlaSafeWandbLogger() as logger:
        logger.watch(model, "parameters", 1, log_graph=False)
        torch.optim.SGD(model.parameters()).step()
        logger.log_metrics({"loss": 0.5}, 3)
        logger.experiment.summary["score"] = 0.9
    (run,) = online.runs
    assert run.series("loss") == [(3, 0.5)] and (run.summary["score"], run.summary["loss"]) == (0.9, 0.5)
    assert [row[STEP] for row in run.history for key in row if key.startswith("parameters/")] == [3] * 7000


@pytest.mark.parametrize("how", ["unwatch", "finish", "drop the model"])
def test_the_optimizers_hooks_go_with_the_last_watch(here, how):
    hooks, logger = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks, XlaSafeWandbLogger()
    logger.watch(model := nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), log_freq=1)
    loop(logger, model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert hooks
    if how == "drop the model":
        del model
    else:
        getattr(logger.experiment, how)()
    assert not hooks


def test_a_copy_of_the_logger_watches_its_own_copy_of_the_model(here):
    with XlaSafeWandbLogger() as logger:
        logger.watch(model := nn.Linear(4, 1), log_freq=1)
        pair = (logger, model)
        for _ in range(3):
            pair = copy.deepcopy(pair)
        loop(*pair, torch.optim.SGD(pair[1].parameters(), lr=0.1))
        assert [watcher.model for watcher in session_of(logger).watches().of_this_rank()] == [model, pair[1]]
    assert [step for step, _ in read_run(here).series("gradients_norm/weight")] == [0, 1]


def test_a_pickle_holds_the_keys_of_format_2(here):
    with XlaSafeWandbLogger() as logger:
        logger.watch(model := nn.Linear(4, 1), "parameters", 5)
        stored = {"kinds": ("parameters",), "freq": 5, "log_graph": True, "index": 0, "everywhere": True}
        assert logger.__getstate__()["_watches"] == [(model, stored)]


@pytest.mark.swallows
def test_a_fault_in_watch_does_not_end_training(here, monkeypatch):
    monkeypatch.setattr(histogram, "stats_of_all", lambda tensors: 1 / 0)
    with XlaSafeWandbLogger() as logger, pytest.warns(LoggingWarning, match="ZeroDivisionError") as caught:
        logger.watch(model := nn.Linear(4, 1), log_freq=1)
        loop(logger, model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert len(caught) == 1 and read_run(here).series("tag") == common.tags(2)


@pytest.mark.parametrize("setup", ["ddp_spawn", "ddp"])
@pytest.mark.slow
def test_ddp_and_sharded_parameters(tmp_path, setup):
    job = Job(tmp_path, "watched_ddp.py", setup).wait()
    run = job.run()
    assert run.series("gradients_norm/whole.weight") == [(0, pytest.approx(1.5))]  # the mean of 1 and 2
    assert not [key for key in run.summary if "sharded" in key]
    assert job.output.count("watch() cannot see sharded parameters such as 'sharded.weight'") == 1


@pytest.mark.xla
@pytest.mark.slow
def test_a_writer_that_watches_alone_keeps_nothing_alive_until_its_row_is_read(tmp_path):
    job = Job(tmp_path, "watched_by_one_core.py", layout="2x1").wait()
    assert [note["alive"] for note in job.notes("dropped")] == [[False] * 3] * 2
    assert job.run().series("gradients_norm/weight") == [(0, pytest.approx(4))]
    assert len(job.run().series("parameters_norm/weight")) == 2 and "cleared or changed" in job.warnings[0]


@pytest.mark.parametrize("together", [True, False], ids=["setup", "setup_module"])
def test_watch_model_under_fabric(here, together):
    with XlaSafeWandbLogger(watch_model="gradients", watch_log_freq=2) as logger:
        fabric = L.Fabric(accelerator="cpu", devices=1, loggers=logger)
        for model in (nn.Linear(4, 1), nn.Linear(4, 1)):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            loop(logger, *(fabric.setup(model, optimizer) if together else (fabric.setup_module(model), optimizer)))
    run = read_run(here)
    assert [[step for step, _ in run.series(f"gradients/{name}")] for name in ("weight", "graph_1weight")] == [[1], [1]]


def test_scaled_gradients_are_measured_where_they_are(here, monkeypatch):
    model, measured, measure = nn.Linear(4, 1), [], histogram.stats_of_all
    monkeypatch.setattr(histogram, "stats_of_all", lambda tensors: measured.extend(tensors) or measure(tensors))
    with XlaSafeWandbLogger() as logger:
        logger.watch(model, log_freq=1)
        loop(logger, model, torch.optim.Adam(model.parameters(), fused=True), 1, torch.amp.GradScaler("cpu"))
    assert list(map(id, measured)) == [id(parameter.grad) for parameter in model.parameters()]
