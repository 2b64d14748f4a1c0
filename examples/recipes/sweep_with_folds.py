"""A W&B sweep. Each trial's run holds the mean that the sweep reads, and each of its folds has a run of its own."""

import lightning as L
import wandb
from model import DATA, Regression, loader
from sklearn.model_selection import KFold
from torch.utils.data import Subset

from lightning_wandb_xla import XlaSafeWandbLogger

SWEEP = {
    "method": "grid",
    "metric": {"name": "mean_loss", "goal": "minimize"},
    "parameters": {"lr": {"values": [0.1, 0.01]}},
}


def trial():
    with XlaSafeWandbLogger(job_type="trial") as main:  # the first logger takes the trial's run
        lr, losses = main.experiment.config["lr"], []
        for fold, parts in enumerate(KFold(2).split(DATA)):
            with XlaSafeWandbLogger(id=f"{main.version}-{fold}", group=main.version, job_type="fold") as logger:
                trainer = L.Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=1, logger=logger)
                trainer.fit(Regression(lr), *(loader(Subset(DATA, part)) for part in parts))
            losses.append(trainer.callback_metrics["val/loss"].item())
        main.log_metrics({"mean_loss": sum(losses) / len(losses)})


if __name__ == "__main__":
    wandb.agent(wandb.sweep(SWEEP, project="recipes"), trial, count=2)
