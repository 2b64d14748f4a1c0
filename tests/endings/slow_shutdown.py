"""wait|exit: logs 20 rows, and then waits or exits. wandb's own finish is held until the test says go."""

import sys

import common

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.job import signals
from lightning_wandb_xla.upstream import wandb_run


def finish(*args, original=wandb_run.finish):
    common.note("finishing")
    common.wait_for("go")
    original(*args)


def heard(*args, original=signals._OnTerm.__call__):
    common.note("signal")
    original(*args)


wandb_run.finish, signals._OnTerm.__call__, signals.FINISH_DEADLINE = finish, heard, 100
logger = XlaSafeWandbLogger()
for step, tag in common.tags(20):
    logger.log_metrics({"tag": tag}, step)
common.note("logged")
if sys.argv[1] == "wait":
    common.wait_for("never")
