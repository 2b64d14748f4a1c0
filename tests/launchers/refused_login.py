"""wandb refuses the run, since a tag is too long."""

import common

from lightning_wandb_xla import XlaSafeWandbLogger

if __name__ == "__main__":
    try:
        common.trainer(XlaSafeWandbLogger(tags=["x" * 65]), "tpu").fit(common.Regression())
    except Exception as error:
        common.note("caught", error=str(error))
