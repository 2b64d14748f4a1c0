"""A torchmetrics object that sees every core's data. With no TPU and no account:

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
    torch_xla.sync()  # or core 0 would run the collective alone when it prints the results
    return list(states)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        # To validate the arguments would read them from the device in each step.
        self.accuracy = BinaryAccuracy(dist_sync_fn=gather, distributed_available_fn=always, validate_args=False)

    def validation_step(self, labels):
        self.accuracy.update(torch.ones_like(labels), labels)
        self.log("val/accuracy", self.accuracy)


def always():
    return True


if __name__ == "__main__":
    labels = torch.tensor([1, 0, 0, 0] * 8)  # a quarter of the answers are right, and on four cores all are core 0's
    trainer = L.Trainer(accelerator="tpu", logger=XlaSafeWandbLogger(project="recipes"))
    trainer.validate(Classifier(), torch.utils.data.DataLoader(labels, batch_size=2))
