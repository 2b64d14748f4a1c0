"""SEED: one launch with seeded delays, and perhaps a fault. It notes what the run must then hold."""

import json
import multiprocessing
import os
import random
import signal
import sys
import time

import common
from lightning.pytorch.strategies import XLAStrategy

from lightning_wandb_xla import XlaSafeWandbLogger

STEPS = 12
FAULTS = [None, None, None, "raise", "kill", "sigterm", "sigterm-group", "ctrl-c"]


def plan(seed):
    seeded = random.Random(seed)
    fault = {"fault": seeded.choice(FAULTS), "core": seeded.randrange(8), "at": seeded.randrange(1, STEPS)}
    return {**fault, "logger": {"eager": seeded.random() < 0.7, "per_core": seeded.random() < 0.3}}


def dawdle(*where, most):
    time.sleep(random.Random(json.dumps([sys.argv[1], *where])).random() * most)


class Dawdling(XLAStrategy):
    def setup_distributed(self):
        dawdle("rank", self.global_rank, most=0.3)
        super().setup_distributed()


class Model(common.Regression):
    def on_train_batch_start(self, batch, index):
        step, rank, chosen = self.global_step, self.global_rank, plan(int(sys.argv[1]))
        dawdle(step, rank, most=0.03)
        if chosen["fault"] is None or step != chosen["at"]:
            return
        self.trainer.strategy.barrier()  # so the writer has logged exactly `at` steps
        if rank != chosen["core"]:
            return
        if chosen["fault"] == "raise":
            raise ValueError("boom")
        targets = {"kill": os.getpid(), "sigterm": multiprocessing.parent_process().pid}
        number = {"kill": signal.SIGKILL, "ctrl-c": signal.SIGINT}.get(chosen["fault"], signal.SIGTERM)
        os.kill(targets.get(chosen["fault"], 0), number)
        common.wait_for("never")


if __name__ == "__main__":
    logger = XlaSafeWandbLogger(**plan(int(sys.argv[1]))["logger"])
    try:
        common.trainer(logger, "tpu", strategy=Dawdling(), max_epochs=STEPS // 4, limit_val_batches=0).fit(Model())
    except BaseException as error:
        common.note("caught", error=repr(error))
