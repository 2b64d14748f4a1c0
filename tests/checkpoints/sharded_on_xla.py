"""Saves XLA FSDP's shards and loads them again. The logger is an argument of the launch."""

import os

import lightning as L
import torch
from lightning.fabric.strategies import XLAFSDPStrategy

from lightning_wandb_xla import XlaSafeWandbLogger


def train(fabric, logger, path):
    state = {"model": fabric.setup_module(torch.nn.Linear(2, 1))}
    logger.log_metrics({"tag": 0.0}, 0)
    fabric.save(path, state)
    assert fabric.load(path, state, strict=True) == {}


if __name__ == "__main__":
    logger, path = XlaSafeWandbLogger(resume_from_checkpoint="saved"), f"saved/{int(os.path.exists('saved'))}"
    L.Fabric(accelerator="tpu", strategy=XLAFSDPStrategy(state_dict_type="sharded")).launch(train, logger, path)
