"""The progress bar, Fabric and other loggers, with deferred metrics and without. Each scenario is one launch."""

import sys
import threading

import common
import lightning as L
import torch
import torch_xla
import torch_xla.debug.metrics as met
from common import note
from internals import session_of
from lightning.pytorch.callbacks import LearningRateMonitor, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger
from one_xla_device import counters
from same_graphs import graphs

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.xla import lightning, reads


def catch_up(logger):
    """So that each step's reads fall into that step."""
    if logger:
        reads.of_this_rank().copy_out_of_user_buffers()
        session_of(logger).flush()
    torch_xla._XLAC._xla_wait_device_ops([])


def state():
    items = met.counter_value("aten::_local_scalar_dense") or 0
    return {**counters(), "blocking": items}, graphs()


def report(scenario, ordinal, before):
    (counts, hashes), (old_counts, old_hashes) = state(), before
    differences = {name: counts[name] - old_counts[name] for name in counts}
    note(scenario, ordinal=ordinal, graphs=hashes[len(old_hashes) :], **differences)


# What a step costs


class Counted(common.Regression):
    """Counts two steps of the second epoch."""

    def __init__(self, scenario):
        super().__init__()
        self.scenario = scenario

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log_dict({f"m{i}": loss + i + 2 for i in range(5)}, prog_bar=self.scenario.startswith(("tqdm", "rich")))
        return loss

    def on_train_batch_start(self, batch, index):
        catch_up(self.logger)
        if self.global_step == 5:
            self.before = state()
        if self.global_step == 7:
            report(self.scenario, self.global_rank, self.before)


def count_trainer(scenario):
    ours = XlaSafeWandbLogger(save_dir=scenario, defer_metrics="undeferred" not in scenario)
    loggers = [] if scenario == "none" else [ours, *[CSVLogger(scenario)] * ("csv" in scenario)]
    bars = {"tqdm": [TQDMProgressBar()], "rich": [RichProgressBar()]}.get(scenario[:4], [])
    callbacks = [*bars, *[LearningRateMonitor("step")] * ("csv" in scenario)]
    settings = {"callbacks": callbacks, "enable_progress_bar": bool(bars), "limit_val_batches": 0, "max_epochs": 2}
    common.trainer(loggers, "tpu", **settings).fit(Counted(scenario))


def fabric_loop(fabric, scenario):
    model = common.Regression().linear
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(7):
        x = common.X[:4].to(fabric.device)
        loss = model(x).square().mean()
        metrics = {f"m{i}": loss.detach() + i + 2 for i in range(5)}
        fabric.backward(loss)
        optimizer.step()
        catch_up(fabric.loggers and fabric.logger)
        if step == 4:
            before = state()
        if step == 6:
            report(scenario, fabric.global_rank, before)
        if "pending" in scenario or "alone" in scenario:
            metrics = {"m0": (metrics["m0"] + 3).reshape(1)[0]}
        # Fabric reads them even if it has no logger.
        if fabric.loggers and (fabric.is_global_zero or "alone" not in scenario):
            fabric.log_dict(metrics, step)
        del metrics
    for logger in fabric.loggers:
        logger.finalize("success")


def count_fabric(scenario):
    ours = XlaSafeWandbLogger(save_dir=scenario, defer_metrics="undeferred" not in scenario)
    loggers = [] if "none" in scenario else [ours, *[CSVLogger(scenario)] * ("csv" in scenario)]
    L.Fabric(accelerator="tpu", loggers=loggers).launch(fabric_loop, scenario)


# What each of them gets


class Spy(Logger):
    """It logs on every rank. The job has it pass for one of Lightning's own, whose calls may be delayed."""

    name, version = "spy", 0

    def __init__(self, scenario):
        super().__init__()
        self.scenario, self.calls, self.threads = scenario, [], set()

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.calls.append([repr(metrics), repr(step)])
        self.threads.add(threading.get_ident())

    def save(self):
        self.calls.append("save")

    def finalize(self, status):
        if self.threads:
            is_own = self.threads == {threading.get_ident()}
            note(f"spy {self.scenario}", ordinal=torch_xla.runtime.global_ordinal(), calls=self.calls, is_own=is_own)


class SpyBar(TQDMProgressBar):
    def get_metrics(self, trainer, model):
        found = super().get_metrics(trainer, model)
        model.shown.append({key: value for key, value in found.items() if key != "v_num"})
        return found


class Busy(common.Regression):
    """With ``held``, nothing is read in the background until training ends."""

    def __init__(self, scenario):
        super().__init__()
        self.scenario, self.shown, self.seen = scenario, [], []

    def on_train_start(self):
        self.gate = threading.Event()
        if self.scenario == "held":
            session_of(self.logger).sender.put(self.gate.wait, rows=0)

    def on_train_batch_start(self, batch, index):
        if self.scenario != "held":
            session_of(self.logger).flush()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("tag", 100.0 * self.global_step + self.global_rank, prog_bar=True)
        self.log("synced", loss, prog_bar=True, sync_dist=True, on_epoch=True)
        if self.current_epoch == 1:
            self.log("step", 1000.0 + self.global_step)
        if index == 2:
            self.logger.experiment.log({"direct": self.global_step})
        if index == 3 and self.global_rank == 1:
            self.trainer.loggers[-1].save()
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if index == 1:
            self.log("pending", outputs["loss"] * 2, sync_dist=True, prog_bar=True)
        self.seen.append(sorted(self.trainer.callback_metrics))
        if self.global_step == 7:
            self.seen.append(self.get_metrics())

    def get_metrics(self):
        """It has the name of the bar's method, and is not the bar."""
        return dict(self.trainer.progress_bar_metrics)

    def validation_step(self, batch):
        self.log("val", self.loss(batch), on_step=True, sync_dist=True, prog_bar=True)

    def on_train_epoch_end(self):
        self.shown.append("end")
        self.seen.append(len(self.trainer.loggers[-1].calls))
        self.seen.append(dict(self.trainer.progress_bar_metrics))
        self.seen.append({key: value.item() for key, value in self.trainer.callback_metrics.items()})

    def on_train_end(self):
        self.seen.append(len(self.trainer.loggers[-1].calls))
        self.gate.set()
        note(f"bar {self.scenario}", ordinal=self.global_rank, shown=self.shown, seen=self.seen)


def compare(scenario):
    ours = XlaSafeWandbLogger(save_dir=scenario, defer_metrics=scenario != "at-once")
    settings = {"callbacks": [SpyBar(), LearningRateMonitor("step")], "enable_progress_bar": True, "max_epochs": 2}
    common.trainer([ours, Spy(scenario)], "tpu", **settings).fit(Busy(scenario))


def fail(fabric):
    values = [torch.tensor(step + 2.0).to(fabric.device) for step in range(3)]
    torch_xla.sync()
    for step, value in enumerate(values):
        fabric.log("tag", value, step)
    try:
        fabric.log("many", torch.ones(2).to(fabric.device))
    except ValueError as error:
        note("many", error=error)
    raise KeyError


def fabric_failing(scenario):
    try:
        L.Fabric(accelerator="tpu", loggers=XlaSafeWandbLogger(save_dir=scenario)).launch(fail)
    except KeyError:
        note("failed")


if __name__ == "__main__":
    lightning._OWN_PACKAGES += (__name__,)
    for scenario in sys.argv[1:]:
        ways = {"at-once": compare, "held": compare, "prompt": compare, "failing": fabric_failing}
        ways.get(scenario, count_fabric if scenario.startswith("fabric") else count_trainer)(scenario)
