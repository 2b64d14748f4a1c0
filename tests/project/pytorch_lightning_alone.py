"""SETUP: the ``pytorch_lightning`` package with its own classes, then each package's logger in the other's Trainer."""

import sys

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_wandb_xla import pytorch_lightning as ours

IMPORTED_LIGHTNING = "lightning" in sys.modules

import common  # noqa: E402

import lightning_wandb_xla  # noqa: E402


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        self.log("tag", 100.0 * self.global_step + self.global_rank)
        return self.linear(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(logger):
    trainer = pl.Trainer(
        logger=logger, max_epochs=1, log_every_n_steps=1, **common.QUIET, **common.hardware(sys.argv[1])
    )
    trainer.fit(Model(), DataLoader(common.X, batch_size=16 // trainer.num_devices))
    return [type(callback).__module__ for callback in trainer.callbacks if isinstance(callback, ours.XlaRankCallback)]


if __name__ == "__main__":
    logger = ours.XlaSafeWandbLogger(save_dir="own", watch_model="all", watch_log_freq=4)
    facts = {"is_stock": isinstance(logger, pl.loggers.WandbLogger), "imported_lightning": IMPORTED_LIGHTNING}
    common.note("own", callbacks=len(fit(logger)), **facts)
    fit(lightning_wandb_xla.XlaSafeWandbLogger(save_dir="mixed"))
    common.trainer(ours.XlaSafeWandbLogger(save_dir="reversed"), sys.argv[1]).fit(common.Regression())
