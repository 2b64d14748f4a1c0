"""SEED: one launch with seeded delays, and perhaps a fault. It notes what the run must then hold."""

import json
import os
import random
import signal
import sys
import time

import common
import torch
from lightning.pytorch.strategies import XLAStrategy

from lightning_wandb_xla import XlaSafeWandbLogger

STEPS = 12
FAULTS = [None, None, None, "raise", "kill", "sigterm", "sigterm-group", "ctrl-c"]
NODE_FAULTS = [None, "raise", "raise", "kill", "sigterm-node"]


def plan(seed):
    seeded = random.Random(seed)
    fault = {"fault": seeded.choice(FAULTS), "core": seeded.randrange(8), "at": seeded.randrange(1, STEPS)}
    chosen = {**fault, "logger": {"eager": seeded.random() < 0.7, "per_core": seeded.random() < 0.3}, "nodes": 1}
    if seed % 4 == 3:  # two nodes of two CPU ranks each, with the fault on the second
        logger = {**chosen["logger"], "health": seeded.random() < 0.5, "stall_timeout": seeded.choice([None, 600])}
        chosen |= {"nodes": 2, "logger": logger, "fault": seeded.choice(NODE_FAULTS), "core": seeded.choice([2, 3])}
    return chosen


def dawdle(*where, most):
    time.sleep(random.Random(json.dumps([sys.argv[1], *where])).random() * most)


class Dawdling(XLAStrategy):
    def setup_distributed(self):
        dawdle("rank", self.global_rank, most=0.3)
        super().setup_distributed()


def meet_fault(step, rank, barrier):
    chosen = plan(int(sys.argv[1]))
    dawdle(step, rank, most=0.03)
    if chosen["fault"] is None or step != chosen["at"]:
        return
    barrier()  # so the writer has logged exactly `at` steps
    if rank != chosen["core"]:
        return
    if chosen["fault"] == "raise":
        raise ValueError("boom")
    targets = {"kill": os.getpid(), "sigterm": os.getppid(), "sigterm-node": os.getppid()}
    number = {"kill": signal.SIGKILL, "ctrl-c": signal.SIGINT}.get(chosen["fault"], signal.SIGTERM)
    os.kill(targets.get(chosen["fault"], 0), number)
    common.wait_for("never")


class Model(common.Regression):
    def on_train_batch_start(self, batch, index):
        meet_fault(self.global_step, self.global_rank, self.trainer.strategy.barrier)


def on_two_nodes(fabric):
    model = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
    for step in range(STEPS):
        meet_fault(step, fabric.global_rank, fabric.barrier)
        fabric.backward(model(common.X).mean())
        optimizer.step()
        fabric.log("tag", 100.0 * step + fabric.global_rank, step)


if __name__ == "__main__":
    logger = XlaSafeWandbLogger(**plan(int(sys.argv[1]))["logger"])
    if plan(int(sys.argv[1]))["nodes"] == 2:
        common.L.Fabric(accelerator="cpu", devices=2, num_nodes=2, loggers=logger).launch(on_two_nodes)
        sys.exit()
    try:
        common.trainer(logger, "tpu", strategy=Dawdling(), max_epochs=STEPS // 4, limit_val_batches=0).fit(Model())
    except BaseException as error:
        common.note("caught", error=repr(error))
