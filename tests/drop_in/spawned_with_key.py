"""The only key is in the logger's settings. One run is created by the launcher, and one by the spawned writer."""

import os

import torch
import wandb

from lightning_wandb_xla import XlaSafeWandbLogger


def work(index, loggers):
    for logger in loggers:
        logger.log_metrics({"tag": 0.0}, 0)
        artifact = wandb.Artifact("script", "code")
        artifact.add_file(__file__)
        logger.experiment.log_artifact(artifact)


if __name__ == "__main__":
    settings = {"api_key": os.environ.pop("JOB_KEY")}
    loggers = [XlaSafeWandbLogger(settings=settings, eager=eager) for eager in (True, False)]
    torch.multiprocessing.spawn(work, (loggers,), nprocs=1)
