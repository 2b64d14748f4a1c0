"""The small model and data that the recipes train."""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

_x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(_x, _x.sum(dim=1, keepdim=True))


def loader(dataset=DATA):
    return DataLoader(dataset, batch_size=16)


class Regression(L.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(4, 1))

    def loss(self, batch):
        return torch.nn.functional.mse_loss(batch[0] @ self.weight, batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)
