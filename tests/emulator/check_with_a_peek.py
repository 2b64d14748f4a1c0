"""The job of ``check``, in which core 1 runs one graph alone. It holds no collective, so nothing else goes wrong."""

import os

import torch

from lightning_wandb_xla.testing import check_job


def peek(self, batch, index):
    if (self.global_rank, index) == (1, 2):
        (torch.ones(3).to(self.device) * 2).cpu()


check_job.Model.on_train_batch_start = peek
check_job.train("emulator", os.getcwd())
