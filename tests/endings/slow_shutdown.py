"""wait|exit: logs 20 rows, and then waits or exits. wandb's own finish is held until the test says go."""

import sys

import common

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client import run as wandb_run
from lightning_wandb_xla.session import shutdown
from lightning_wandb_xla.util.timeouts import timeouts


def finish(*args, original=wandb_run.finish):
    common.note("finishing")
    common.wait_for("go")
    original(*args)


def heard(*args, original=shutdown._Handler.__call__):
    common.note("signal")
    original(*args)


wandb_run.finish, shutdown._Handler.__call__, timeouts.sigterm_finish = finish, heard, 100
logger = XlaSafeWandbLogger()
for step, tag in common.tags(20):
    logger.log_metrics({"tag": tag}, step)
common.note("logged")
if sys.argv[1] == "wait":
    common.wait_for("never")
