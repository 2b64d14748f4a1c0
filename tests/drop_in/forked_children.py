"""Forks while another thread is inside wandb's console lock, which would block the child's first print."""

import os
import sys
import threading
import warnings

import common
import wandb
from wandb.sdk.lib import console_capture

from lightning_wandb_xla import XlaSafeWandbLogger

# From Python 3.12 the parent would print this inside fork(), and so wait for the lock that we hold on purpose.
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
common.count_calls(wandb, "_attach")
logger = XlaSafeWandbLogger(config={"seed": 7})
for step in range(2):
    holding, forked = threading.Event(), threading.Event()

    def hold(holding=holding, forked=forked):
        with console_capture._module_rlock:
            holding.set()
            forked.wait()

    threading.Thread(target=hold).start()
    holding.wait()
    if (child := os.fork()) == 0:
        print("from the child")
        common.note("child", run=wandb.run, config=dict(logger.experiment.config), id=logger.experiment.id)
        sys.exit(step)  # runs the inherited exit handlers
    forked.set()
    os.waitpid(child, 0)
    logger.log_metrics({"tag": 100.0 * step}, step)
