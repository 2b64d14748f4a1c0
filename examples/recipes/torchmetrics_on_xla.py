"""torchmetrics objects that see every core's data. With no TPU and no account:

WANDB_MODE=offline python -m lightning_wandb_xla emulate --layout 2x2 torchmetrics_on_xla.py
"""

import lightning as L
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torchmetrics.classification import BinaryAccuracy

from lightning_wandb_xla import XlaSafeWandbLogger


def gather(state, group=None):
    """Return each core's state. They must have the same shape."""
    states = xm.all_gather(state[None])
    torch_xla.sync()  # without this, core 0 would run the collective alone when it prints the results
    return list(states)


def always():
    return True


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        # To validate the arguments would read them from the device in each step.
        self.logged = BinaryAccuracy(validate_args=False)
        self.by_hand = BinaryAccuracy(dist_sync_fn=gather, distributed_available_fn=always, validate_args=False)

    def validation_step(self, labels):
        self.logged.update(torch.ones_like(labels), labels)
        self.by_hand.update(torch.ones_like(labels), labels)
        self.log("val/accuracy", self.logged)  # the logger syncs it

    def on_validation_epoch_end(self):
        self.log("val/error", 1 - self.by_hand.compute())  # every core must call it
        self.by_hand.reset()


if __name__ == "__main__":
    labels = torch.tensor([1, 0, 0, 0] * 32)  # a quarter of the answers are right, and on four cores all are core 0's
    trainer = L.Trainer(accelerator="tpu", logger=XlaSafeWandbLogger(project="recipes"))
    trainer.validate(Classifier(), torch.utils.data.DataLoader(labels, batch_size=2))
