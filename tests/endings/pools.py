"""Trials in a ``multiprocessing.Pool``, which ends its workers with SIGTERM; then a pool that is handed a logger."""

import gc
import multiprocessing

import common
import wandb

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.session.registry import registry

common.count_calls(wandb, "_attach")


def trial(name):
    common.trainer(XlaSafeWandbLogger(save_dir=name)).fit(common.Regression())


def stuck(name):
    XlaSafeWandbLogger(save_dir=name).log_metrics({"tag": 0.0}, 0)
    common.tell("stuck")
    common.wait_for("never")


def read(logger):
    return logger.version, logger.experiment.id, logger.experiment.config["seed"], wandb.config.seed, wandb.run


def write(logger):
    logger.experiment.config["from_pool"] = 1
    logger.log_metrics({"tag": 0.0}, 0)


def read_version(logger):
    assert logger.version and registry.active


def wait_until_idle():
    common.wait_until(lambda: gc.collect() is None or not registry.active, "the worker still follows a finished run")


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    with fork.Pool(2) as pool:
        pool.map(trial, ["a", "b", "c"], chunksize=1)
    with fork.Pool(1) as pool:
        pool.map_async(stuck, ["stuck"])
        common.wait_for("stuck")
    logger = XlaSafeWandbLogger(save_dir="parent", config={"seed": 7})
    with fork.Pool(2) as pool:
        common.note("read", found=pool.map(read, [logger] * 2))
    with fork.Pool(1) as pool:
        pool.map(write, [logger])
    logger.finish()
    with fork.Pool(1) as pool:
        with XlaSafeWandbLogger(save_dir="later") as logger:
            pool.map(read_version, [logger])
        pool.apply(wait_until_idle)
