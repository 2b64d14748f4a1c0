"""SETUP FAULT...: one ``fit`` of 16 steps for each fault, in a folder of its name."""

import os
import signal
import sys
import time

import common
import torch
import wandb
from common import note
from internals import session_of

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.stalls import heartbeat
from lightning_wandb_xla.util.timeouts import timeouts

DELAY = 0.2


def die_while_saving_own_log():
    """After it has been copied to the run's folder, and before wandb is told."""
    save = wandb.Run.save

    def die_or_save(run, path, **kwargs):
        if path.endswith("core-0.log"):
            os.kill(os.getpid(), signal.SIGKILL)
        return save(run, path, **kwargs)

    wandb.Run.save, timeouts.upload_logs = die_or_save, 0
    while True:
        print("not saved yet")
        time.sleep(0.1)


class Model(common.Regression):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def training_step(self, batch, index):
        x, y = batch
        if self.fault == "straggler" and self.global_rank == 1:
            time.sleep(DELAY)
        if self.fault == "shapes":
            x, y = x.repeat(self.global_step + 1, 1), y.repeat(self.global_step + 1, 1)
        if self.fault == "fallback":
            x = x * torch.unique(torch.ones_like(x))
        if self.fault == "failing" and (self.global_step, self.global_rank) == (3, 1):
            raise ValueError("only on core 1")
        if self.fault == "killed" and (self.global_step, self.global_rank) == (3, 0):
            die_while_saving_own_log()
        self.log("loss", self.loss((x, y)))
        return super().training_step((x, y))

    def on_train_batch_end(self, outputs, batch, index):
        if self.fault == "reads":
            outputs["loss"].item(), self.linear.weight.cpu()
        if self.fault == "straggler" and self.global_rank == 0:
            note("quick core", lead_time=heartbeat.read(session_of(self.logger).job.folder.path)[0].lead_time)
        if index == 2 and self.fault != "rare rows":
            self.logger.experiment.log({"direct": 1})

    def on_train_start(self):
        print(f"out {self.global_rank}")
        print(f"error {self.global_rank}", file=sys.stderr)

    def collate(self, rows):
        time.sleep(DELAY * (self.fault == "loader"))
        return torch.utils.data.default_collate(rows)

    def train_dataloader(self):
        return self.loader(collate_fn=self.collate)

    def val_dataloader(self):
        return self.loader()


if __name__ == "__main__":
    setup, *faults = sys.argv[1:]
    for fault in faults:
        print(f"== {fault}")
        on = {"health": True, "stall_timeout": 60} if fault != "off" else {}
        try:
            with XlaSafeWandbLogger(save_dir=fault, **on) as logger:
                common.trainer(logger, setup, max_epochs=4, log_every_n_steps=50 if fault == "rare rows" else 1).fit(
                    Model(fault)
                )
        except Exception as error:
            note("caught", error=error)
