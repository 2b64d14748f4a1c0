"""Registers an exit handler that logs: before the logger exists, before its stage, and after that."""

import atexit

import common
import wandb

from lightning_wandb_xla import XlaSafeWandbLogger

wandb.setup()
atexit.register(lambda: logger.log_metrics({"final": "first"}))
logger = XlaSafeWandbLogger()
atexit.register(logger.log_metrics, {"final": "middle"})
common.trainer(logger).fit(common.Regression())
atexit.register(wandb.log, {"final": "last"})
