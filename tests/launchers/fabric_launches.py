"""SETUP WAY...: a Fabric launch for each way of getting the logger to the cores."""

import sys

import common
import lightning as L
import torch
import wandb
from common import note
from lightning.fabric.utilities import rank_zero_only

from lightning_wandb_xla import XlaSafeWandbLogger

ROWS = 2000


def new_logger(way):
    return XlaSafeWandbLogger(way, way, config={"seed": 7}, id="named" if way == "named" else None)


def train(fabric, way, logger=None):
    logger = logger or (fabric.logger if fabric.loggers else new_logger(way))
    run, rank = logger.experiment, fabric.global_rank
    identity = {"version": logger.version, "name": run.name, "dir": run.dir, "seed": run.config["seed"]}
    note(way, ordinal=rank, host=fabric.node_rank, rank=int(rank_zero_only.rank), **identity)
    model = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(3):
        optimizer.zero_grad()
        loss = model(fabric.to_device(common.X)).mean()
        fabric.backward(loss)
        optimizer.step()
        logger.log_metrics({"tag": loss * 0 + 100 * step + rank}, step)  # pending, on XLA
    wandb.config.update({f"plain_{rank}": 1})
    for row in range(ROWS):
        logger.log_metrics({"burst": row + rank / 10}, row)
    return rank


if __name__ == "__main__":
    for way in sys.argv[2:]:
        logger = None if way == "inside" else new_logger(way)
        fabric = L.Fabric(loggers=logger if way in ("loggers", "named") else None, **common.hardware(sys.argv[1]))
        result = fabric.launch(train, way, logger if way == "argument" else None)
        note("returned", way=way, result=result)
