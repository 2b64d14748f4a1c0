"""Two Fabric launches under ``ddp``. In the first, rank 0 has one more logger than rank 1."""

import os

import common

from lightning_wandb_xla import XlaSafeWandbLogger

extra = [XlaSafeWandbLogger(save_dir="extra")] if os.environ.get("LOCAL_RANK", "0") == "0" else []
for name, more in (("first", extra), ("second", [])):
    logger = XlaSafeWandbLogger(save_dir=name)
    fabric = common.L.Fabric(loggers=[*more, logger], **common.hardware("ddp"))
    fabric.launch()
    common.note(name, version=logger.version)
    fabric.barrier()
