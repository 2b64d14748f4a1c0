"""LAUNCHER...: the logger with no Trainer and no Fabric."""

import multiprocessing.util
import sys
import threading
import time

import torch
import wandb
from common import note, tell, wait_for
from internals import session_of

from lightning_wandb_xla import XlaSafeWandbLogger


def work(index, logger, way):
    if way == "xmp-inside" and index == 0:
        wait_for("1")  # its sibling thread constructs the logger first
    logger = logger or XlaSafeWandbLogger(save_dir=way, notes=f"from {index}")
    tell(index)
    note(f"version {way}", version=logger.version)
    wandb.config.update({f"config_{index}": 1})  # before any use of the logger
    value = torch.ones((), device="cpu" if way.startswith("torch") else "xla")
    for step in range(3):
        logger.log_metrics({"tag": value * 100 * step + index}, step)  # still pending when the function returns


def outlive(index, logger):
    """A monitor thread logs once more after its core has left."""

    def monitor():
        while any(rank.global_rank == index for rank in list(session_of(logger).place.running)):
            time.sleep(0.01)
        logger.log_metrics({"late": index})
        done.set()

    done = threading.Event()
    multiprocessing.util.Finalize(None, done.wait, exitpriority=1000)  # the process's exit comes after that
    threading.Thread(target=monitor).start()


def share(index, logger, model):
    logger.watch(model)


def fail(index, logger):
    if index == 1:
        raise ValueError("boom")


def launch(way):
    logger = None if way.endswith("inside") else XlaSafeWandbLogger(save_dir=way)
    if way.startswith("torch"):
        return torch.multiprocessing.spawn(work, (logger, way), nprocs=2)
    import torch_xla
    import torch_xla.distributed.xla_multiprocessing as xmp

    if way == "launch":
        return torch_xla.launch(work, (logger, way))
    others = {"shared": (share, (torch.nn.Linear(1, 1),)), "failing": (fail, ()), "outlived": (outlive, ())}
    function, args = others.get(way, (work, (way,)))
    try:
        xmp.spawn(function, (logger, *args), start_method="fork")
    except (RuntimeError, ValueError) as error:
        note(way, error=str(error))


if __name__ == "__main__":
    for way in sys.argv[1:]:
        launch(way)
