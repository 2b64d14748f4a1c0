"""A plain Accelerate loop: under ``notebook_launcher`` on XLA, or else as one of several CPU processes."""

import os
import sys

import torch
from accelerate import Accelerator, notebook_launcher
from common import X, note
from torch.utils.data import DataLoader

from lightning_wandb_xla.accelerate import XlaSafeWandbTracker


def train(folder, tracker=None):
    tracker = tracker or XlaSafeWandbTracker("p", dir=folder)
    accelerator = Accelerator(log_with=tracker, cpu=sys.argv[1] == "cpu")
    accelerator.init_trackers("p", config={"lr": 0.1})
    model = torch.nn.Linear(4, 1)
    tracker.watch(model, "all", 2)
    loader = DataLoader(X, batch_size=16 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
    for step, batch in enumerate(loader):
        loss = model(batch).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        tag = 100.0 * step + accelerator.process_index
        tensor = loss * 0 + tag
        accelerator.log({"tag": tag, "tensor": tensor, "temporary": tensor * 2}, step=step)
    accelerator.log({"last": tensor + 1}, step=4)
    if sys.argv[1] != "cpu":  # it depends on a collective, which the main process must not run alone
        accelerator.log({"reduced": sys.modules["torch_xla.core.xla_model"].all_reduce("sum", tensor)}, step=5)
    note(folder, index=accelerator.process_index, type=accelerator.distributed_type.value, id=tracker.tracker.id)
    accelerator.end_training()


if __name__ == "__main__":
    if sys.argv[1] == "cpu":
        train("inside")
    else:
        os.environ.update(KAGGLE_KERNEL_RUN_TYPE="test", TPU_NAME="emulated")  # what it takes for a TPU notebook
        notebook_launcher(train, ("inside",))
        notebook_launcher(train, ("argument", XlaSafeWandbTracker("p", dir="argument")))
