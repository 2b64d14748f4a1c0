"""WAY FAULT: the last rank of two nodes meets the fault. A comment marks each line to blame."""

import os
import signal
import sys
import time

import common
import lightning as L
import torch
import torch.distributed as dist
from common import note

from lightning_wandb_xla import XlaSafeWandbLogger

way, fault = sys.argv[1:]
RANKS = int(os.environ["LOCAL_WORLD_SIZE"])
HARDWARE = {"accelerator": "cpu", "devices": RANKS, "num_nodes": 2, "strategy": "ddp"}


def meet_fault(step):
    is_last = dist.get_rank() == dist.get_world_size() - 1
    if fault == "everything" and is_last:
        time.sleep(0.3)
        if step == 6:
            note("paused")
            common.wait_for("go")
    if fault == "pause" and step == 3:
        note("paused")
        common.wait_for("go")
    if fault == "kill" and step == 3 and is_last:
        os.kill(os.getpid(), signal.SIGKILL)
    if fault in ("everything", "raise") and step == 8 and is_last:
        raise ValueError("the \x1b[31mplanted\x1b[0m cause")  # raise
    return torch.nan if fault == "everything" and step == 7 and is_last else 1.0


def train(fabric):
    model = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(10):
        factor = meet_fault(step)
        fabric.backward(model(common.X).mean())
        optimizer.step()
        fabric.log_dict({"tag": 100.0 * step, "factor": factor}, step)


def reduce_by_hand(logger):
    dist.init_process_group("gloo")
    for step in range(10):
        dist.all_reduce(torch.tensor(meet_fault(step)))
        logger.log_metrics({"tag": 100.0 * step}, step)


class Model(common.Regression):
    def on_train_batch_start(self, batch, index):
        meet_fault(self.global_step)


if __name__ == "__main__":
    timeout = {"everything": 4, "none": 600}.get(fault)
    logger = XlaSafeWandbLogger(health=fault in ("everything", "pause", "none"), stall_timeout=timeout)
    if way == "trainer":
        common.trainer(logger, max_epochs=3, limit_val_batches=0, **HARDWARE).fit(Model())
    elif way == "function":
        L.Fabric(loggers=logger, **HARDWARE).launch(train)
    else:
        try:
            if way == "plain":
                reduce_by_hand(logger)
            else:
                (fabric := L.Fabric(loggers=logger, **HARDWARE)).launch()
                train(fabric)
        finally:
            dist.destroy_process_group()
