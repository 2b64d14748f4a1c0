"""Writes a file with ``fabric.save``, named after the release that runs it."""

import torch
from lightning import Fabric

import lightning_wandb_xla

with lightning_wandb_xla.XlaSafeWandbLogger(id="old", project="p", entity="team", offline=True) as logger:
    fabric = Fabric(accelerator="cpu", devices=1, loggers=logger)
    fabric.save(f"release-{lightning_wandb_xla.__version__}-fabric.pt", {"model": torch.nn.Linear(2, 1), "step": 3})
