"""The model of train.py under LightningCLI: python cli.py fit --config cli.yaml"""

import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, TensorDataset
from train import Regression

from lightning_wandb_xla import WandbSaveConfigCallback


class Model(Regression):
    def train_dataloader(self):
        x = torch.randn(256, 16)
        return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8)

    val_dataloader = train_dataloader


if __name__ == "__main__":
    LightningCLI(Model, save_config_callback=WandbSaveConfigCallback)
