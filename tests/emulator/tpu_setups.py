"""The ways to use a TPU besides plain data parallelism, and what a core learns of its machine."""

import os
import sys
import time

import common
import lightning as L
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from common import note
from lightning.fabric.strategies import XLAFSDPStrategy
from torch_xla._internal import tpu
from torch_xla.distributed import spmd as xs

from lightning_wandb_xla import testing

DEVICE_TIME = 0.2


def zeros():
    return common.Regression().linear


def batches(rank=0, world=1):
    for x, y in zip(common.X.split(common.GLOBAL_BATCH), common.Y.split(common.GLOBAL_BATCH), strict=True):
        yield x[rank::world].to("xla"), y[rank::world].to("xla")


def weights(model):
    """Through the model's own forward, since FSDP keeps only a shard of them."""
    with torch.no_grad():
        outputs = model(torch.eye(5, 4).to("xla")).flatten()
    return (outputs[:4] - outputs[4]).tolist()


def train_sharded(fabric):
    model = fabric.setup_module(zeros())
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), common.LR))
    for x, y in batches(fabric.global_rank, fabric.world_size):
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
    note("fsdp", weights=weights(model), shards=sum("shard" in name for name, _ in model.named_parameters()))


def fsdp():
    L.Fabric(accelerator="tpu", strategy=XLAFSDPStrategy()).launch(train_sharded)


def spmd():
    xr.use_spmd()
    count = xr.global_runtime_device_count()
    mesh, model = xs.Mesh(list(range(count)), (count,), ("data",)), zeros().to("xla")
    optimizer = torch.optim.SGD(model.parameters(), common.LR)
    start = time.monotonic()
    for x, y in batches():
        xs.mark_sharding(x, mesh, ("data", None))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        torch_xla.sync()
    note("spmd", weights=weights(model), devices=count, process=[xr.process_index(), xr.process_count()])
    note("spmd time", seconds=time.monotonic() - start)


def train_replica(rank):
    dist.init_process_group("xla", init_method="xla://")
    model = zeros().to("xla")
    optimizer = torch.optim.SGD(model.parameters(), common.LR)
    for x, y in batches(dist.get_rank(), dist.get_world_size()):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        xm.optimizer_step(optimizer, barrier=True)
    note("torchrun", weights=weights(model), ordinal=xr.global_ordinal())
    if rank == 1:
        unanswered = xm.all_reduce("sum", model.bias)
        torch_xla.sync()
        del unanswered


def torchrun():
    torch_xla.launch(train_replica)


def describe(rank):
    note(
        "core",
        ordinal=rank,
        local=xr.local_ordinal(),
        host_index=xr.host_index(),
        process=xr.process_index(),
        slice=os.environ["MEGASCALE_SLICE_ID"],
        counts=[xr.world_size(), xr.global_runtime_device_count(), xr.process_count(), tpu.num_tpu_workers()],
        memory=xm.get_memory_info(),
    )


def topology():
    note("launcher", host_index=xr.host_index(), slice=os.environ["MEGASCALE_SLICE_ID"])
    torch_xla.launch(describe, start_method="fork")


def time_steps(rank):
    x = torch.ones(2).to("xla")
    for kind in ("compiling", "inference", "training"):
        start = time.monotonic()
        for _ in range(2):
            if kind == "training":
                x.detach().requires_grad_().sum().backward()
            x = x + 1
            torch_xla.sync()
        x.cpu()
        note(kind, seconds=time.monotonic() - start)


def device_time():
    testing.emulate("2x2", device_time=DEVICE_TIME)
    torch_xla.launch(time_steps, start_method="fork")


def greet(rank):
    note("spawned", total=xm.all_reduce("sum", torch.tensor([rank]).to("xla")).item())


def spawned():
    torch_xla.launch(greet)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
