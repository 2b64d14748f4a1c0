"""WAY: a job that would not end by itself, and that has faults."""

import sys

import common
import lightning as L
import torch
from common import note


class Model(common.Regression):
    def training_step(self, batch):
        loss = self.loss(batch)
        loss.item()  # read
        self.log("ratio", loss * (torch.nan if (self.global_step, self.global_rank) == (9, 1) else 2))  # nan
        return loss

    def validation_step(self, batch, index):
        note("validated")

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(1000))


def train(fabric):
    model = torch.nn.Linear(4, 1).to(fabric.device)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
    while True:
        fabric.backward(model(common.X.to(fabric.device)).sum())
        optimizer.step()


if __name__ == "__main__":
    if sys.argv[1] == "fabric":
        L.Fabric(accelerator="tpu").launch(train)
    else:
        settings = {"max_epochs": -1, "min_epochs": 1000, "check_val_every_n_epoch": 1000}
        common.trainer(False, sys.argv[1], **settings).fit(Model())
    note("went on")
