"""SETUP FAULT...: each fault stops one core until the test has seen its report and says ``go``."""

import ctypes
import os
import sys
import time
from pathlib import Path

import common
import lightning as L
import psutil
import torch
from common import note

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.xla import counters

TIMEOUT = 3
#: The step of each, in one job.
STEPS = {"suspended": 1, "sleep": 2, "gil": 4, "skip": 7}


def pause(name):
    note(name, line=sys._getframe().f_lineno + 1)
    any(time.sleep(0.02) or os.path.exists(f"{os.environ['JOB_NOTES']}.{name}") for _ in range(5000))


def hold_the_gil():
    os.mkfifo("gil")
    pipe, read, byte = os.open("gil", os.O_RDWR), ctypes.PyDLL(None).read, ctypes.create_string_buffer(1)
    note("gil", line=sys._getframe().f_lineno + 1)
    read(pipe, byte, 1)


def keep_moving(logger):
    """Until the test says so. It is told once the watchdog is in its loop."""
    note("suspended")
    while not os.path.exists(f"{os.environ['JOB_NOTES']}.suspended"):
        logger.log_metrics({"moving": 1})
        found = [one for one in psutil.Process().children() if "watchdog" in " ".join(one.cmdline())]
        if found and found[0].cpu_percent(0.5) < 20:
            note("watchdog")


class Model(common.Regression):
    def has(self, fault):
        return fault in faults and self.global_step == STEPS[fault] and self.global_rank == core_of(fault, self.trainer)

    def configure_callbacks(self):
        if "late" in faults:  # before the ranks connect
            pause("late")
        return []

    def training_step(self, batch):
        if self.has("suspended"):
            keep_moving(self.logger)
        if self.has("sleep"):
            pause("sleep")
        if self.has("gil"):
            hold_the_gil()
        if self.has("skip"):
            pause("skip")
        return super().training_step(batch)

    def on_train_batch_end(self, outputs, batch, index):
        if not self.has("skip"):
            self.trainer.strategy.barrier()

    def on_train_start(self):
        self.logger.experiment.name = "renamed"


def core_of(fault, trainer):
    """The GIL is held in the writer's process, which then cannot report anything."""
    return 0 if fault == "gil" else trainer.world_size - 1


def with_fabric(fabric):
    model = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(4):
        if (fabric.global_rank, step) == (1, 2):
            pause("sleep")
        fabric.backward(model(common.X.to(fabric.device)).sum())
        optimizer.step()
        fabric.log("tag", 100.0 * step, step)
        fabric.barrier()


def with_accelerate(index, tracker):
    from accelerate import Accelerator

    accelerator = Accelerator(log_with=tracker, cpu=index is None)
    accelerator.init_trackers("p")
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for step in range(4):
        if (accelerator.process_index, step) == (1, 2):
            pause("sleep")
        print(f"process {accelerator.process_index}")
        accelerator.backward(model(common.X.to(accelerator.device)).sum())
        optimizer.step()
        accelerator.log({"tag": 100.0 * step}, step)
        accelerator.wait_for_everyone()
    accelerator.end_training()


def compile_for_long(logger):
    """A graph grows until its compile outlasts the timeout. Others as large follow, until the test has seen enough."""
    import torch_xla
    import torch_xla.distributed.spmd as xs

    torch_xla.runtime.use_spmd()
    model = torch.nn.Linear(4, 4)
    model, optimizer = L.Fabric(accelerator="cpu", loggers=logger).setup(
        model, torch.optim.SGD(model.parameters(), 0.1)
    )
    for _ in range(3):
        xs.mark_sharding(sharded := torch.ones(4, 4).to("xla"), xs.Mesh([0, 1], (2,)), (0, None))
        sharded.cpu()
    note("counters", unfinished=counters.unfinished_compiles())
    size = 200
    while not os.path.exists(f"{os.environ['JOB_NOTES']}.compile"):
        x = torch.ones(4, 4).to("xla")
        for i in range(size):
            x = (x @ x).tanh().roll(i % 3 + 1, 0).cumsum(1)
            if i % 100 == 0:  # to build the graph is no stall either
                optimizer.optimizer.step()
        optimizer.optimizer.step()
        start = time.monotonic()
        torch_xla.sync()
        size += 1 if time.monotonic() > start + 3 else size


if __name__ == "__main__":
    setup, *faults = sys.argv[1:]
    sys.path.append(Path("ignored by Python"))
    if faults == ["compile"]:
        compile_for_long(XlaSafeWandbLogger(stall_timeout=1))
    elif faults == ["late"]:
        common.trainer(XlaSafeWandbLogger(stall_timeout=TIMEOUT), setup, devices=1, num_nodes=2).fit(Model())
    elif faults == ["accelerate"]:
        from lightning_wandb_xla.accelerate import XlaSafeWandbTracker

        tracker = XlaSafeWandbTracker("p", stall_timeout=TIMEOUT, health=True)
        if setup == "tpu":
            sys.modules["torch_xla"].launch(with_accelerate, (tracker,), start_method="fork")
        else:
            with_accelerate(None, tracker)
    elif faults == ["fabric"]:
        logger = XlaSafeWandbLogger(stall_timeout=TIMEOUT, health=True)
        fabric = L.Fabric(loggers=logger, **common.hardware(setup))
        fabric.launch(with_fabric) if setup == "tpu" else (fabric.launch(), with_fabric(fabric))
    else:
        logger = XlaSafeWandbLogger(stall_timeout=TIMEOUT, tags=["mine"])
        common.trainer(logger, setup, max_epochs=2, limit_val_batches=0).fit(Model())
