"""SETUP: rank 0 alone watches a model of which one part is replicated, and one part sharded."""

import sys

import common
import lightning as L
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_wandb_xla import XlaSafeWandbLogger


def train(fabric):
    model = torch.nn.ModuleDict({"whole": torch.nn.Linear(1, 1), "sharded": torch.nn.Linear(2, 2, bias=False)})
    model.sharded.weight = torch.nn.Parameter(
        distribute_tensor(torch.ones(2, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
    )
    whole, optimizer = fabric.setup(model.whole, torch.optim.SGD(model.whole.parameters(), lr=0.1))
    if fabric.is_global_zero:
        fabric.logger.watch(model, "all", 1)
    fabric.backward(whole(torch.tensor([fabric.global_rank + 1.0])).sum())
    optimizer.step()
    fabric.log("tag", 0, 0)


if __name__ == "__main__":
    L.Fabric(loggers=XlaSafeWandbLogger(), **common.hardware(sys.argv[1])).launch(train)
