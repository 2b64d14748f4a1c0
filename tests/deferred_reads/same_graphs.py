"""Records the graphs, executions and transfers of each core's training loop, one scenario after another."""

import os
import re
import sys
from pathlib import Path

import common
import lightning as L
import torch
import torch_xla
from common import note
from internals import session_of
from one_xla_device import counters

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.xla import reads

# torch-xla reads the name of its log once, so each worker picks its own before it runs a graph.
os.register_at_fork(after_in_child=lambda: os.environ.update(XLA_SAVE_TENSORS_FILE=f"graphs-{os.getpid()}"))


def graphs():
    (log,) = Path().glob(f"graphs-{os.getpid()}.*")
    return re.findall(r"Graph Hash: (\w+)", log.read_text())


class Model(common.Regression):
    def __init__(self, scenario):
        super().__init__()
        self.scenario = scenario

    def on_train_start(self):
        if self.scenario in ("everywhere", "unwatched") or (self.scenario == "rank-zero" and self.global_rank == 0):
            self.logger.watch(self, "all", 2)

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log_dict({f"m{i}": loss + i + 2 for i in range(10)})
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if self.scenario == "pending":
            self.log("late", outputs["loss"] * 2)
        if self.scenario in ("everywhere", "rank-zero", "before") and index == 3 and self.global_rank == 0:
            self.expected = [self.linear.weight.grad, self.linear.weight.detach()]

    def on_train_epoch_start(self):
        if self.scenario == "unwatched" and self.current_epoch == 1:
            self.logger.experiment.unwatch(self)
        self.before = self.state()

    def on_train_epoch_end(self):
        (counts, hashes), (before, old) = self.state(), self.before
        if self.current_epoch == 1:
            note(
                self.scenario,
                ordinal=self.global_rank,
                graphs=hashes[len(old) :],
                **{k: counts[k] - before[k] for k in counts},
            )

    def on_train_end(self):
        if hasattr(self, "expected"):
            torch.save([tensor.cpu() for tensor in self.expected], f"{self.scenario}.pt")

    def state(self):
        torch_xla.sync(wait=True)
        if self.logger:
            reads.of_this_rank().copy_out_of_user_buffers()  # so that the epoch has all its copies
            session_of(self.logger).flush()
        torch_xla._XLAC._xla_wait_device_ops([])  # an execution is counted as it ends
        return counters(), graphs()


def clears_before_the_sync(fabric, everywhere):
    """As Accelerate's loops do."""
    model = torch.nn.Linear(4, 1).to(fabric.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if everywhere or fabric.global_rank == 0:
        fabric.logger.watch(model, "gradients", 2)
    for step in range(4):
        model(torch.full((4,), step + 2.0).to(fabric.device)).sum().backward()
        torch_xla.core.xla_model.optimizer_step(optimizer)
        optimizer.zero_grad()
        fabric.logger.log_metrics({"tag": 100.0 * step}, step)
        torch_xla.sync()


def writer_alone(fabric):
    """While every core holds a pending row, the writer logs many plain ones, and calls ``finish``."""
    torch_xla.sync(wait=True)
    before = counters()["executions"]
    fabric.logger.log_metrics({"pending": torch.tensor(2.0, device="xla") * 3})
    if fabric.global_rank == 0:
        for row in range(1100):
            fabric.logger.log_metrics({"plain": row})
        fabric.logger.finish()
    torch_xla._XLAC._xla_wait_device_ops([])
    note("alone", executions=counters()["executions"] - before)


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        logger = scenario != "none" and XlaSafeWandbLogger(save_dir=scenario)
        if scenario.startswith("cleared"):
            L.Fabric(accelerator="tpu", loggers=logger).launch(clears_before_the_sync, scenario == "cleared-everywhere")
            continue
        if scenario == "alone":
            L.Fabric(accelerator="tpu", loggers=logger).launch(writer_alone)
            continue
        model = Model(scenario)
        if scenario == "before":
            logger.watch(model, "all", 2)
        common.trainer(logger, "tpu", max_epochs=2, limit_val_batches=0).fit(model)
