"""variable|socket: takes that away, then trains in workers, and then in the launcher."""

import os
import sys

import common

from lightning_wandb_xla import XlaSafeWandbLogger

if __name__ == "__main__":
    logger = XlaSafeWandbLogger()
    if sys.argv[1] == "variable":
        del os.environ["WANDB_SERVICE"]
    else:
        os.remove(os.environ["WANDB_SERVICE"].partition("-unix-")[2])
    common.trainer(logger, "ddp_fork").fit(common.Regression())
    common.trainer(logger).fit(common.Regression())
