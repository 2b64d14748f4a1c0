"""Wrote the files beside it, with release 47a799e installed. Users have such files: never remake them."""

import os
import pickle

import lightning as L
import torch

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.accelerate import XlaSafeWandbTracker


class Model(L.LightningModule):
    def __init__(self, run_logger):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.linear = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.linear(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def store(name, value):
    with open(f"format2-{name}.pickle", "wb") as file:
        pickle.dump(value, file)


if __name__ == "__main__":
    names = {"id": "old", "name": "the-name", "project": "p", "entity": "team", "prefix": "pre"}
    with XlaSafeWandbLogger(**names, config={"seed": 7}, per_core=True, health=True) as logger:
        logger.watch(watched := torch.nn.Linear(2, 1), "all", 5)
        trainer = L.Trainer(accelerator="cpu", max_steps=2, logger=logger, enable_checkpointing=False)
        trainer.fit(Model(logger), torch.utils.data.DataLoader(torch.ones(2, 4)))
        trainer.save_checkpoint("format2.ckpt")
    store("finished", [logger, logger.experiment, logger.experiment.config])
    store("tracker", XlaSafeWandbTracker("p", eager=False, id="tracker", mode="offline"))

    os.environ["NODE_RANK"] = "1"  # so that the logger keeps these calls for the run's creator
    logger = XlaSafeWandbLogger(id="lazy", project="p", config={"seed": 7}, tags=["t"], offline=True, eager=False)
    logger.log_hyperparams({"early": 1})
    logger.log_metrics({"before": 3}, 0)
    logger.experiment.summary["best"] = 2
    store("lazy", logger)
    os._exit(0)
