"""Plants one fault, to show what ``stall_timeout`` and ``health`` say of it. With no TPU and no account:

WANDB_MODE=offline python -m lightning_wandb_xla emulate --layout 2x2 diagnose.py sleep
"""

import argparse
import time

import lightning as L
import torch

from lightning_wandb_xla import XlaSafeWandbLogger

TIMEOUT = 10


class Model(L.LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.linear = fault, torch.nn.Linear(4, 1)

    def has(self, fault, step):
        return (self.fault, self.global_rank, self.global_step) == (fault, 1, step)

    def training_step(self, batch):
        if self.has("sleep", 3) or self.has("skip", 4):
            time.sleep(TIMEOUT + 5)
        if self.fault == "shapes":
            batch = batch[: 1 + self.global_step]
        if self.fault == "fallback":
            batch = batch + torch.unique(torch.ones_like(batch))
        self.log("loss", loss := self.linear(batch).square().mean())
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if self.fault in ("sleep", "skip") and not self.has("skip", 4):
            self.trainer.strategy.barrier()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(1024, 4), batch_size=16, collate_fn=self.collate)

    def collate(self, rows):
        if self.fault == "loader":
            time.sleep(1)
        return torch.stack(rows)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=["none", "sleep", "skip", "loader", "shapes", "fallback"])
    logger = XlaSafeWandbLogger(project="diagnose", stall_timeout=TIMEOUT, health=True)
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False}
    trainer = L.Trainer(accelerator="tpu", max_epochs=1, log_every_n_steps=8, logger=logger, **quiet)
    trainer.fit(Model(parser.parse_args().fault))
