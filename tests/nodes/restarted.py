"""WHEN: under torchrun, rank 1 raises in training. In the restart it dies before rank 0 connects, or while it does."""

import os
import sys
import threading

import common

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.session import connecting

is_restart, rank = os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", int(os.environ["RANK"])


class Model(common.Regression):
    def on_train_batch_start(self, batch, index):
        if (self.global_step, rank) == (2, 1):
            raise ValueError("boom")


def tell_once_connecting():
    common.wait_until(lambda: connecting._waiting, "it never connected")
    common.tell("ready")


if is_restart and rank == 1:
    common.wait_for("ready")
    sys.exit("no such file")
logger = XlaSafeWandbLogger(id="job")
if is_restart and sys.argv[1] == "before":
    common.tell("ready")
    common.wait_for("never")
elif is_restart:
    threading.Thread(target=tell_once_connecting, daemon=True).start()
common.trainer(logger, "ddp").fit(Model())
