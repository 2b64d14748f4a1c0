"""Plants one fault, to show what ``stall_timeout`` and ``health`` say of it. With no TPU and no account:

WANDB_MODE=offline python -m lightning_wandb_xla emulate --layout 2x2 diagnose.py sleep
"""

import argparse
import time

import lightning as L
import torch
import torchmetrics
from lightning.pytorch.strategies import XLAStrategy

from lightning_wandb_xla import XlaSafeWandbLogger

TIMEOUT = 10
FAULTS = {
    "none": "a healthy job",
    "sleep": "core 1 stops for a while",
    "skip": "core 1 skips a collective",
    "extra": "core 1 calls an extra collective",
    "uneven": "core 1 has a batch less",
    "loader": "the data loader is slow",
    "shapes": "each batch has another shape",
    "index": "each step takes another row",
    "read": "each step reads a tensor",
    "sync_dist": "each step syncs a metric",
    "fallback": "an operation runs on the CPU",
    "validation": "each batch of validation has another shape",
    "nan": "core 1 gets a bad batch",
    "seeds": "each core starts from other weights",
    "unreduced": "the gradients are not reduced",
    "torchmetrics": "a metric that is computed by hand sees one core's data",
}


class Model(L.LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.linear = fault, torch.nn.Linear(4, 1)
        self.mean = torchmetrics.MeanMetric(nan_strategy="disable")

    def has(self, fault, step):
        return (self.fault, self.global_rank, self.global_step) == (fault, 1, step)

    def setup(self, stage):
        if self.fault == "seeds":
            torch.manual_seed(self.global_rank)
            self.linear = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        if self.has("sleep", 3) or self.has("skip", 4):
            time.sleep(TIMEOUT + 5)
        if self.has("nan", 7):
            batch = batch / torch.zeros_like(batch)
        if self.fault == "index":
            batch = batch[self.global_step]
        if self.fault == "fallback":
            batch = batch + torch.unique(torch.ones_like(batch))
        loss = self.linear(batch).square().mean()
        if self.fault == "read" and loss > 1e6:
            print("The loss is large.")
        self.log("loss", loss, sync_dist=self.fault == "sync_dist")
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if self.has("extra", 4):
            self.trainer.strategy.barrier()
        if self.fault in ("sleep", "skip") and self.global_step == 4 and not self.has("skip", 4):
            self.trainer.strategy.barrier()

    def on_train_epoch_end(self):
        self.trainer.strategy.barrier()

    def optimizer_step(self, epoch, index, optimizer, closure):
        (optimizer.optimizer if self.fault == "unreduced" else optimizer).step(closure=closure)

    def validation_step(self, batch):
        loss = self.linear(batch).square().mean()
        if self.fault == "torchmetrics":
            self.mean.update(loss)
        self.log("val_loss", loss, sync_dist=True)

    def on_validation_epoch_end(self):
        if self.fault == "torchmetrics":
            self.log("mean", self.mean.compute(), sync_dist=True)

    def batches(self, has_new_shapes):
        count = 16 - (self.fault == "uneven" and self.global_rank == 1)
        numbers = torch.Generator().manual_seed(self.global_rank)
        batches = [torch.randn(16 + index * has_new_shapes, 4, generator=numbers) for index in range(count)]
        return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=self.prepare_batch)

    def prepare_batch(self, batch):
        if self.fault == "loader" and self.training:
            time.sleep(0.5)
        return batch

    def train_dataloader(self):
        return self.batches(self.fault == "shapes")

    def val_dataloader(self):
        return self.batches(self.fault == "validation")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fault", choices=FAULTS, help="\n".join(f"{name}: {what}" for name, what in FAULTS.items()))
    fault = parser.parse_args().fault
    logger = XlaSafeWandbLogger(project="diagnose", stall_timeout=TIMEOUT, health=True)
    trainer = L.Trainer(
        accelerator="tpu",
        strategy=XLAStrategy(sync_module_states=fault != "seeds"),
        max_epochs=1,
        log_every_n_steps=8,
        logger=logger,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(fault))
