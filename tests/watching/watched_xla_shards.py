"""WAY...: trains a model under XLA's FSDP, each way in a folder of its name, beside a whole copy on the CPU."""

import copy
import sys
import warnings

import common
import lightning as L
import torch
import torch_xla
from common import note
from lightning.fabric.strategies import XLAFSDPStrategy
from torch import nn
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.watch import histogram_xla

BOUNDS, SUMS = histogram_xla._BOUNDS, histogram_xla._SUMS
SETTINGS = {"rows": {"shard_param_on_dim_0": True}, "joined": {"flatten_parameters": True}}
torch.manual_seed(0)
MODEL = nn.Sequential(nn.Linear(4, 67), nn.Linear(67, 1))
with torch.no_grad():  # away from zero, so that padding would show
    MODEL[0].weight += 2


def fail_to_trace(*tensors, layouts):
    raise MemoryError


def fail_to_compile(*tensors, layouts):
    return torch_xla._XLAC._xla_custom_call(tensors[1:2], "out_of_hbm", [[1]], [torch.int32], False, "", 1, {})


def step_of(model, optimizer, backward, x):
    optimizer.zero_grad()
    backward(loss := model(x).square().mean())
    optimizer.step()
    return loss


def train(fabric, way):
    model = copy.deepcopy(MODEL)
    model[1] = XlaFullyShardedDataParallel(model[1].to(fabric.device), **SETTINGS.get(way, {}))
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.001))
    if way == "each core" or (way == "one core" and fabric.global_rank == 0):
        fabric.logger.watch(model, "all", 1)
    for step in range(7):
        if (way, fabric.global_rank, step) == ("changed", 0, 0):
            fabric.logger.watch(model, "gradients", 2)
        if (way, fabric.global_rank, step) == ("changed", 0, 3):
            fabric.logger.experiment.unwatch(model)
        if (way, fabric.global_rank) == ("fault", 1):
            histogram_xla._BOUNDS = fail_to_trace if step == 3 else BOUNDS
            histogram_xla._SUMS = fail_to_compile if step == 5 else SUMS
        x = common.X[fabric.global_rank :: fabric.world_size].to(fabric.device)
        fabric.log("tag", step_of(model, optimizer, fabric.backward, x) * 0 + 100 * step, step)
        note("compiles", way=way, step=step, count=torch_xla._XLAC._xla_counter_value("UncachedCompile"))


def train_whole():
    optimizer, seen = torch.optim.SGD(MODEL.parameters(), 0.001), []
    for _ in range(7):
        step_of(MODEL, optimizer, torch.Tensor.backward, common.X)
        named = list(MODEL.named_parameters())
        gradients, parameters = {name: one.grad for name, one in named}, {name: one.data.clone() for name, one in named}
        seen.append({"gradients": gradients, "parameters": parameters})
    torch.save(seen, "whole.pt")


if __name__ == "__main__":
    warnings.simplefilter("always")
    for way in sys.argv[1:]:
        print(f"== {way}", flush=True)
        options = {} if way.endswith("core") else {"watch_model": "all", "watch_log_freq": 1}
        with XlaSafeWandbLogger(save_dir=way, **options) as logger:
            strategy = XLAFSDPStrategy(**SETTINGS.get(way, {}))
            L.Fabric(accelerator="tpu", strategy=strategy, loggers=logger).launch(train, way)
    train_whole()  # last, since a backward pass here would break those of forked workers
