"""Deferred metrics and watch on one XLA device. Each scenario logs to a folder of its own name."""

import math
import os
import threading

import common
import lightning as L
import torch
import torch_xla
import torch_xla.debug.metrics as met
import wandb
from common import note
from histogram_cases import cases
from internals import session_of
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from torch.utils.data import DataLoader

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.watch import histogram_xla


def counters():
    names = {"compiles": "CompileTime", "executions": "ExecuteTime", "transfers": "TransferFromDeviceTime"}
    return {name: (met.metric_data(metric) or [0])[0] for name, metric in names.items()}


class Varied(common.Regression):
    def __init__(self, own_step=False):
        super().__init__()
        self.own_step, self.seen = own_step, []

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True)
        self.log_dict({"count": float(index), "infinite": loss + math.inf})
        if self.own_step:
            self.log("step", 1000.0 + self.global_step)
        if index == 2:
            self.logger.experiment.log({"direct": index})
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        self.log("late", outputs["loss"] * 2)  # after the step's sync, so it is pending when logged
        self.seen.append(sorted(self.trainer.logged_metrics))

    def validation_step(self, batch):
        self.log("val", self.loss(batch), on_step=True, on_epoch=True)


def parity():
    variants = {
        "plain": {},
        "own-step": {},
        "accumulation": {"accumulate_grad_batches": 3},
        "mid-epoch": {"val_check_interval": 2, "log_every_n_steps": 2},
        "beside-csv": {},
    }
    for name, settings in variants.items():
        compare(name, **settings)


def compare(name, **settings):
    for kind in (WandbLogger, XlaSafeWandbLogger):
        folder = f"{name}/{kind.__name__}"
        loggers = [kind(save_dir=folder), *([CSVLogger(folder)] if name == "beside-csv" else [])]
        callbacks = [EarlyStopping("val", min_delta=0.2, patience=1), ModelCheckpoint(folder, monitor="val")]
        trainer = common.trainer(
            loggers, "tpu1", max_epochs=6, callbacks=callbacks, enable_checkpointing=True, **settings
        )
        trainer.fit(model := Varied(name == "own-step"))
        wandb.finish()
        metrics = [
            {key: float(value) for key, value in one.items()}
            for one in (trainer.logged_metrics, trainer.callback_metrics)
        ]
        note(name, state=[metrics, model.seen, trainer.current_epoch, os.path.basename(callbacks[1].best_model_path)])


class TenMetrics(L.LightningModule):
    """24 tensors. Takes the counters before each step."""

    def __init__(self):
        super().__init__()
        self.layers, self.counts = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(12))), []

    def on_train_batch_start(self, batch, index):
        if isinstance(self.logger, XlaSafeWandbLogger):
            session_of(self.logger).flush()
        torch_xla._XLAC._xla_wait_device_ops([])
        self.counts.append(counters())

    def training_step(self, batch):
        loss = self.layers(batch).square().mean()
        self.log_dict({f"m{i}": loss + i + 2 for i in range(10)})
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def count():
    loggers = {
        "none": lambda: False,
        "ours": lambda: XlaSafeWandbLogger(save_dir="count/ours"),
        "undeferred": lambda: XlaSafeWandbLogger(save_dir="count/undeferred", defer_metrics=False),
        "watch": lambda: XlaSafeWandbLogger(save_dir="count/watch", watch_model="all", watch_log_freq=1),
    }
    for name, logger in loggers.items():  # the first compiles the training graph for all
        trainer = common.trainer(logger(), "tpu1")
        trainer.fit(model := TenMetrics(), DataLoader(torch.ones(12, 4), batch_size=2))
        first, before, last = model.counts[0], model.counts[-2], model.counts[-1]
        note(
            f"count {name}",
            **{key: last[key] - before[key] for key in last},
            all_compiles=last["compiles"] - first["compiles"],
        )


def in_place():
    """With the sender held up, so that nothing is read before the tensor changes and its buffer is given away."""
    with XlaSafeWandbLogger(save_dir="in-place") as logger:
        gate = threading.Event()
        session_of(logger).sender.put(gate.wait)
        total = torch.tensor(2.0, device="xla") * 5
        logger.log_metrics({"total": total})  # pending
        total += 3
        torch_xla.sync()
        logger.log_metrics({"total": total.detach()})  # computed, and through an alias that dies at once
        total += 3
        torch_xla.sync()
        logger.log_metrics({"total": total, "pending": total * 2, "nested": {"int": total.int(), "flag": total > 0}})
        torch_xla.sync()
        total.zero_()
        torch_xla.sync()
        gate.set()


class Failing(Varied):
    def on_train_batch_start(self, batch, index):
        if index == 3:
            raise ValueError("boom")


def exception():
    try:
        common.trainer(XlaSafeWandbLogger(save_dir="exception"), "tpu1").fit(Failing())
    except ValueError:
        wandb.finish()


class Rare(Varied):
    def on_train_batch_start(self, batch, index):
        session_of(self.logger).flush()
        note("trail", step=index, sent=self.logger.experiment.summary.get("trainer/global_step"))


def trail():
    common.trainer(XlaSafeWandbLogger(save_dir="trail"), "tpu1", log_every_n_steps=2).fit(Rare())


def histograms(kind):
    tensors = [
        tensor for tensor in cases() if tensor.numel() and not tensor.is_sparse and tensor.dtype != torch.float64
    ]
    on_device = [tensor.to("xla") for tensor in tensors]
    found = histogram_xla.decode(histogram_xla.compute(on_device).cpu())
    torch.save([(tensor.cpu(), list(stats)) for tensor, stats in zip(on_device, found, strict=True)], kind)


if __name__ == "__main__":
    if os.environ.get("XLA_USE_BF16"):  # read once a process
        compare("bf16", precision="bf16-true")
        histograms("histograms.pt")
    else:
        for scenario in (parity, count, in_place, exception, trail):
            scenario()
        histograms("histograms.pt")
