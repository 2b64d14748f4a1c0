"""WAY...: trains a sharded model on four ranks, each way in a folder of its name, and saves the whole tensors."""

import sys
import warnings
from unittest import mock

import common
import lightning as L
import torch
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.watch import histogram

STEPS = 3


def plain():
    """Seven rows do not divide evenly, and of the last layer's one row, three ranks get nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 7), nn.Linear(7, 1))


def sharded(model, way):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    if way in ("tensor", "both"):
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    if way == "tensor":  # as a norm's weight has under sequence parallelism, its gradient is a sum over ranks
        model.extra = nn.Module()
        model.extra.forward = lambda x: x
        model.extra.weight = nn.Parameter(distribute_tensor(torch.ones(5), mesh["tensor"], [Replicate()]))
        return model
    return fully_shard(model, mesh={"hybrid": mesh, "both": mesh["data"]}.get(way) or init_device_mesh("cpu", (4,)))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def train_by_closure(fabric, model):
    """As the Trainer does. Its sanity check leaves gathered parameters in the model, and the first batch is skipped."""
    optimizer = torch.optim.SGD(sharded(model, "fsdp").parameters(), lr=0.01, foreach=False)
    with torch.no_grad():
        model(common.X)
    optimizer.step(lambda: None)
    for step in range(1, STEPS):
        optimizer.step(lambda: model(common.X).square().mean().backward())
        fabric.log("tag", 100.0 * step, step)


def train(fabric, way, model):
    if way == "before the launch":
        return train_by_closure(fabric, model)
    model, logger, rank, seen = sharded(model, way), fabric.logger, fabric.global_rank, []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    if way != "one rank" or rank == 0:
        logger.watch(model, "all", 1)
    if way == "leaving at once":
        with torch.no_grad():  # the model now holds gathered parameters
            model(common.X)
        if rank == 0:
            logger.experiment.unwatch(model)
    for step in range(STEPS):
        if (way, step, rank) == ("leaving", 1, 2):
            logger.experiment.unwatch(model)
        optimizer.zero_grad()
        model(common.X[rank // 2 :: 2]).square().mean().backward()
        if way == "tensor":
            own = torch.arange(5.0) * (rank + 1)
            model.extra.weight.grad = DTensor.from_local(own, model.extra.weight.device_mesh, [Partial()])
        if (way, step, rank) == ("fsdp", 2, 3):
            model[0].weight.grad.to_local()[0, :2] = torch.tensor([torch.nan, torch.inf])
        gradients = {name: whole(parameter.grad) for name, parameter in model.named_parameters()}
        fails = (way, step, rank) == ("fault", 1, 2)
        with mock.patch.object(histogram, "_bin", None if fails else histogram._bin):
            optimizer.step()
        seen.append(
            {"gradients": gradients, "parameters": {name: whole(one) for name, one in model.named_parameters()}}
        )
        fabric.log("tag", 100.0 * step, step)
    if rank == 0:
        torch.save(seen, f"{way}.pt")


if __name__ == "__main__":
    warnings.simplefilter("always")
    for way in sys.argv[1:]:
        print(f"== {way}", flush=True)
        with XlaSafeWandbLogger(save_dir=way) as logger:
            model, strategy = plain(), DDPStrategy(start_method="fork")
            if way == "before the launch":
                logger.watch(model, "all", 2)
            L.Fabric(accelerator="cpu", devices=4, strategy=strategy, loggers=logger).launch(train, way, model)
