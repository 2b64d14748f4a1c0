"""SETUP: wandb's real agent runs two trials. The model's own ``lr`` must not replace the sweep's."""

import sys

import common
import wandb

from lightning_wandb_xla import XlaSafeWandbLogger


class Model(common.Regression):
    def on_train_start(self):
        common.note("core", lr=[wandb.config.lr, self.logger.experiment.config["lr"]])


def trial():
    common.trainer(XlaSafeWandbLogger(), sys.argv[1]).fit(Model())


if __name__ == "__main__":
    sweep = wandb.sweep({"method": "grid", "parameters": {"lr": {"values": [0.01, 0.02]}}}, project="p")
    wandb.agent(sweep, trial, count=2)
