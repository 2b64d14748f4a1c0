"""Rank 0 alone watches on XLA. In the second step the script drops its optimizer and gradients before the sync."""

import weakref

import lightning as L
import torch
import torch_xla
from common import note

from lightning_wandb_xla import XlaSafeWandbLogger


def train(fabric):
    model = torch.nn.Linear(4, 1).to(fabric.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if fabric.global_rank == 0:
        fabric.logger.watch(model, "all", 1)
    for step in range(2):
        model(torch.full((4,), 2.0).to(fabric.device)).sum().backward()
        optimizer.step()
        if step == 1:
            dropped = list(map(weakref.ref, (optimizer, model.weight.grad, model.bias.grad)))
            model.zero_grad()
            del optimizer
            note("dropped", alive=[reference() is not None for reference in dropped])
        fabric.logger.log_metrics({"tag": 100.0 * step}, step)
        torch_xla.sync()


if __name__ == "__main__":
    L.Fabric(accelerator="tpu", loggers=XlaSafeWandbLogger()).launch(train)
