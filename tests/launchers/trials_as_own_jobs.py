"""A tuner's children, each with a logger and a Trainer of its own; then processes that have a rank but no Trainer."""

import copy
import multiprocessing
import os
import pickle
import time

import common
import lightning as L
import psutil
import torch
from lightning.pytorch.utilities import rank_zero_only

from lightning_wandb_xla import XlaSafeWandbLogger

SIBLING = multiprocessing.Value("i")


def new_logger(name):
    logger = XlaSafeWandbLogger(save_dir=name)
    logger.log_hyperparams({"name": name})
    return logger


def trial(index, kind):
    logger = new_logger(f"{kind}-{index}")
    copy.deepcopy(logger), pickle.loads(pickle.dumps(logger))  # which must change nothing
    common.trainer(logger).fit(common.Regression())
    if kind == "spawn" and index == 1:
        SIBLING.value = os.getpid()
    while kind == "spawn" and index == 0 and (not SIBLING.value or psutil.pid_exists(SIBLING.value)):
        time.sleep(0.02)  # so this run ends after the other trial's process has gone


if __name__ == "__main__":
    parent = new_logger("parent")
    children = [multiprocessing.get_context("fork").Process(target=trial, args=(i, "process")) for i in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    torch.multiprocessing.start_processes(trial, ("spawn",), nprocs=2, start_method="fork")
    common.trainer(parent).fit(common.Regression())

    os.environ["NODE_RANK"] = "1"
    with new_logger("node-1") as logger:
        logger.log_metrics({"tag": 0.0}, 0)

    os.environ["SLURM_PROCID"], rank_zero_only.rank = "3", 3
    with new_logger("rank-3") as logger:
        logger.log_metrics({"tag": 0.0}, 0)

    fabric = L.Fabric(accelerator="cpu", devices=1, loggers=new_logger("fabric"))
    fabric.setup(torch.nn.Linear(1, 1))
    for step, tag in common.tags(4):
        fabric.log("tag", tag, step)
