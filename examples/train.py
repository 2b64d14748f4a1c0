"""A small regression on every core of a TPU host. Only the logger's name differs from a script for ``WandbLogger``.

On a TPU:     python train.py
Without one:  python -m lightning_wandb_xla emulate --layout v3-8 train.py
"""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_wandb_xla import XlaSafeWandbLogger


class Regression(L.LightningModule):
    def __init__(self, lr: float = 0.05):
        super().__init__()
        self.save_hyperparameters()
        self.linear = torch.nn.Linear(16, 1)

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch), sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


def main():
    L.seed_everything(0)
    x = torch.randn(1280, 16)
    y = x @ torch.randn(16, 1)
    train, val = (
        DataLoader(TensorDataset(*part), 16, num_workers=1) for part in zip(x.split(1024), y.split(1024), strict=True)
    )

    logger = XlaSafeWandbLogger(project="xla-demo", per_core=True)
    trainer = L.Trainer(accelerator="tpu", devices="auto", max_epochs=3, log_every_n_steps=1, logger=logger)
    trainer.fit(Regression(), train, val)


if __name__ == "__main__":
    main()
