"""A config that is too large for a pickle, and for one value of the process group's store."""

import base64
import pickle
import random

import common
import wandb

from lightning_wandb_xla import XlaSafeWandbLogger


class Model(common.Regression):
    def on_train_start(self):
        common.note("rank", size=len(wandb.config["text"]))


def launch(index, logger):
    common.note("rank", size=len(wandb.config["text"]))


if __name__ == "__main__":
    import torch

    logger = XlaSafeWandbLogger(config={"text": base64.b85encode(random.randbytes(7_200_000)).decode()})
    common.note("pickle", size=len(pickle.dumps(logger)))
    common.trainer(logger, "ddp_fork").fit(Model())
    torch.multiprocessing.spawn(launch, (logger,), nprocs=2)
