"""The threads of one process fork at the same moment, without our logger and then with it."""

import os
import threading

import common
import lightning as L

from lightning_wandb_xla import XlaSafeWandbLogger

_forks = {}


def fork_beside_siblings(strategy):
    """Whether a sibling got into fork() while this thread was held there."""
    inside, overlapped = _forks.setdefault(os.getpid(), ([], threading.Event()))
    me = threading.get_ident()

    def before():
        if threading.get_ident() == me and me not in inside:
            inside.append(me)
            if len(inside) == 1:
                overlapped.wait(1)
                inside.append("released")
            elif "released" not in inside:
                overlapped.set()

    os.register_at_fork(before=before)
    strategy.barrier()
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return overlapped.is_set()


def work(fabric):
    common.note("with" if fabric.loggers else "without", overlapped=fork_beside_siblings(fabric.strategy))


if __name__ == "__main__":
    L.Fabric(accelerator="tpu").launch(work)
    L.Fabric(accelerator="tpu", loggers=XlaSafeWandbLogger()).launch(work)
