"""Under torchrun, only rank 0 has a logger. The other reduces its count as an integer, so rank 0 has to as well."""

import os

import common
from on_two_ranks import Even

from lightning_wandb_xla import XlaSafeWandbLogger

common.trainer(os.environ["RANK"] == "0" and XlaSafeWandbLogger(), "ddp").validate(Even())
