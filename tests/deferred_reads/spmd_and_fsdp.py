"""Our logger under torchrun, SPMD and FSDP, and in long evaluation loops."""

import os
import sys

import common
import lightning as L
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from common import note
from lightning.fabric.strategies import XLAFSDPStrategy
from one_xla_device import counters
from torch_xla._internal import tpu
from torch_xla.distributed import spmd as xs

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.rank import thread_rank


def replica(index, early):
    dist.init_process_group("xla", init_method="xla://")
    for logger in (early, XlaSafeWandbLogger(save_dir="late")):
        for step in range(3):
            tag = torch.tensor(100.0 * step + xr.global_ordinal()).to("xla")
            logger.log_metrics({"tag": tag + 0 * xm.all_reduce("sum", tag)}, step)
            torch_xla.sync()
    dist.destroy_process_group()
    early.log_metrics({"after": xr.global_ordinal()})


def torchrun():
    early = XlaSafeWandbLogger(save_dir="early")
    early.log_hyperparams({"rank": os.environ["RANK"]})
    torch_xla.launch(replica, (early,))


def where(index):
    del os.environ["TPU_SKIP_MDS_QUERY"]
    tpu._get_metadata = None  # so that asking it raises
    note("where", ordinal=index, host=thread_rank().node_rank)


def hosts():
    torch_xla.launch(where, start_method="fork")
    common.trainer(XlaSafeWandbLogger(), "tpu").fit(common.Regression())


def spmd():
    xr.use_spmd()
    mesh, model = xs.Mesh(list(range(4)), (4,), ("model",)), torch.nn.Linear(4, 6).to("xla")
    xs.mark_sharding(model.weight, mesh, ("model", None))  # six rows do not divide evenly
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with XlaSafeWandbLogger(save_dir="spmd") as logger:
        logger.watch(model, "all", 6)
        before = counters()["transfers"]
        for step in range(6):
            x = common.X[:8].to("xla")
            xs.mark_sharding(x, mesh, ("model", None))
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            logger.log_metrics({f"m{i}": loss + i for i in range(10)}, step)
            torch_xla.sync()
        logger.finalize("success")
        note("spmd", transfers=counters()["transfers"] - before, loss=loss.item())
        logger.log_metrics({"sharded": x})
    torch.save([model.weight.grad.cpu(), model.weight.detach().cpu()], "spmd.pt")


def train_sharded(fabric):
    model = fabric.setup_module(common.Regression().linear)
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), common.LR))
    fabric.logger.watch(model, "all", 1)
    for step in range(3):
        fabric.backward(loss := model(common.X[:4].to(fabric.device)).mean())
        fabric.log("tag", loss * 0 + 100 * step + fabric.global_rank, step)
        optimizer.step()


def fsdp():
    logger = XlaSafeWandbLogger(save_dir="fsdp")
    L.Fabric(accelerator="tpu", strategy=XLAFSDPStrategy(), loggers=logger).launch(train_sharded)


class Evaluated(common.Regression):
    def test_step(self, batch):
        loss = self.linear(batch).sum()
        self.log("shown", loss, on_step=True, on_epoch=False, prog_bar=True)
        self.logger.log_metrics({"direct": loss + 2}, self.global_step)

    validation_step = test_step

    def predict_step(self, batch):
        self.logger.log_metrics({"direct": self.linear(batch).sum() + 2})


def evaluation():
    for stage in ("validate", "test", "predict"):
        for batches in (10, 40):
            trainer = common.trainer(XlaSafeWandbLogger(save_dir=f"{stage}{batches}"), "tpu1")
            before = counters()
            getattr(trainer, stage)(Evaluated(), torch.utils.data.DataLoader(common.X[:batches]))
            torch_xla._XLAC._xla_wait_device_ops([])
            note(stage, **{name: count - before[name] for name, count in counters().items()})


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
