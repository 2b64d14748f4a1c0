"""SETUP FAULT...: jobs that train wrongly on two cores, each in a folder of its name."""

import sys
import warnings

import common
import lightning as L
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lightning_wandb_xla import XlaSafeWandbLogger


class BadBatch(common.Regression):
    is_synced = False

    def training_step(self, batch):
        factor = torch.tensor([torch.nan if (self.global_step, self.global_rank) == (2, 1) else 1.0]).to(self.device)
        loss = self.loss([batch[0] * factor, batch[1]])
        self.log("loss", loss, sync_dist=self.is_synced)  # nan
        return loss

    def on_train_batch_end(self, *args):
        self.log("pending", self.linear.bias.sum(), logger=False)  # on XLA, it must not keep the others from being read


def train(fabric, fault):
    torch.manual_seed(fabric.global_rank if fault == "seeds" else 0)
    model = torch.nn.Linear(4, 2)
    if fault == "sharded":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(5):
        optimizer.zero_grad()
        model(common.X[fabric.global_rank :: 2]).square().mean().backward()
        for parameter in model.parameters() if fault in ("seeds", "equal") else ():
            torch.distributed.all_reduce(parameter.grad)
        optimizer.step()  # replicas
        fabric.log("tag", step, step)


if __name__ == "__main__":
    warnings.simplefilter("always")
    setup, *faults = sys.argv[1:]
    for fault in faults:
        with XlaSafeWandbLogger(save_dir=fault, health=True) as logger:
            if fault.endswith("nan"):
                every = 50 if fault == "unlogged_nan" else 1
                logger.watch(model := BadBatch(), "all", every)
                model.is_synced = fault == "synced_nan"
                common.trainer(logger, setup, limit_val_batches=0, log_every_n_steps=every).fit(model)
            else:
                L.Fabric(loggers=logger, **common.hardware(setup)).launch(train, fault)
