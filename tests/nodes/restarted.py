"""Under torchrun, rank 1 raises in training. In the restart it dies before rank 0 connects."""

import os
import sys

import common

from lightning_wandb_xla import XlaSafeWandbLogger

is_restart, rank = os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", int(os.environ["RANK"])


class Model(common.Regression):
    def on_train_batch_start(self, batch, index):
        if (self.global_step, rank) == (2, 1):
            raise ValueError("boom")


if is_restart and rank == 1:
    common.wait_for("ready")
    sys.exit("no such file")
logger = XlaSafeWandbLogger(id="job")
if is_restart:
    common.tell("ready")
    common.wait_for("never")
common.trainer(logger, "ddp").fit(Model())
