"""A configurable ``fit`` and ``test``, which can meet a fault at a chosen step."""

import argparse
import json
import os
import signal
import socket
import sys
import threading
import time

import common
import wandb
from common import note
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment, LSFEnvironment

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.util.timeouts import timeouts

parser = argparse.ArgumentParser()
parser.add_argument("--setup", default="cpu")
parser.add_argument("--logger", type=json.loads, default={})
parser.add_argument("--trainer", type=json.loads, default={})
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--fault", choices=["raise", "raise-alone", "kill", "pause", "loader", "exit"])
parser.add_argument("--at", type=int, default=2, help="the step before which it happens")
parser.add_argument("--core", type=int, default=0)
parser.add_argument("--catch", action="store_true")
parser.add_argument("--then", choices=["test", "refit"])
parser.add_argument("--checkpoint-every", type=int)
parser.add_argument("--handler", action="store_true", help="install a SIGTERM handler first")
parser.add_argument("--sigterm-in-report", action="store_true", help="signal a worker as it reports its failure")
parser.add_argument("--tensorboard", action="store_true")
parser.add_argument("--cluster")
parser.add_argument("--no-early-row", action="store_true", help="leave a lazy logger unused until the launch")
parser.add_argument("--patience", type=float, default=timeouts.upload)
args = parser.parse_args()
timeouts.upload = args.patience


def handler(signum, frame):
    note("handler")


def signal_in_report():
    """The launcher's SIGTERM reaches a rank whose peer has died, just as that rank notes its own error."""
    add_cause = Job.add_cause

    def signal_and_add(*arguments):
        if threading.current_thread() is threading.main_thread():
            Job.add_cause = add_cause
            try:
                signal.raise_signal(signal.SIGTERM)
            except RuntimeError:
                note("handler raised")
                raise
        add_cause(*arguments)

    Job.add_cause = signal_and_add


class Mpi(LightningEnvironment):
    """Lightning's own needs mpi4py. Either way its rank is unknown until the Trainer exists."""

    creates_processes_externally = True

    def node_rank(self):
        return int(os.environ["OMPI_COMM_WORLD_RANK"])


class Model(common.Regression):
    fault = args.fault

    def on_train_start(self):
        run = self.logger.experiment
        where = {"ordinal": self.global_rank, "host": self.trainer.node_rank}
        note("core", version=self.logger.version, id=run.id, config=dict(run.config), plain=dict(wandb.config), **where)
        if args.sigterm_in_report and self.global_rank != args.core:
            signal_in_report()
        if args.tensorboard and self.global_rank == 0:
            from torch.utils.tensorboard import SummaryWriter

            with SummaryWriter("tb") as writer:
                writer.add_scalar("from_tensorboard", 1, 7)

    def training_step(self, batch):
        self.log("synced", float(self.global_rank), sync_dist=True, on_step=True, on_epoch=True)
        return super().training_step(batch)

    def train_dataloader(self):
        if self.fault != "loader":
            return self.loader()
        return self.loader(num_workers=1, worker_init_fn=lambda _: note("loader", handler=signal.getsignal(15)))

    def on_train_batch_start(self, batch, index):
        if self.global_step != args.at:
            return
        chosen = self.global_rank == args.core
        if self.fault == "pause" or (self.fault == "raise-alone" and not chosen):
            note("paused")
            common.wait_for("go")
        elif self.fault in ("raise", "raise-alone") and chosen:
            note("raising", time=time.time())
            raise ValueError("boom")
        elif self.fault == "kill" and chosen:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    if args.handler:
        signal.signal(signal.SIGTERM, handler)
    logger = XlaSafeWandbLogger(**args.logger, **({"sync_tensorboard": True} if args.tensorboard else {}))
    if not args.no_early_row:
        logger.log_hyperparams({"before": 1})
        logger.experiment.config["also_before"] = 2
        logger.log_metrics({"row_before": 3})
    callbacks = [OnExceptionCheckpoint("rescue")] if args.setup == "cpu" else []
    if args.checkpoint_every:
        callbacks.append(ModelCheckpoint(every_n_train_steps=args.checkpoint_every))
    settings = {"max_epochs": args.epochs, "enable_checkpointing": bool(callbacks), **args.trainer}
    if args.cluster == "mpi":
        settings["plugins"] = [Mpi()]
    elif args.cluster == "lsf":  # it finds its node by the host's name, and its port from the job's id
        socket.gethostname = lambda: ["127.0.0.1", "localhost"][int(os.environ["JSM_NAMESPACE_RANK"])]
        port = int(os.environ["MASTER_PORT"])
        LSFEnvironment._get_main_port = staticmethod(lambda: port)
    trainer, model = common.trainer(logger, args.setup, callbacks=callbacks, **settings), Model()
    try:
        trainer.fit(model)
    except BaseException as error:
        note("caught", error=repr(error))
        if not args.catch:
            raise
    model.fault = None
    if args.then == "test":
        trainer.test(model, verbose=False)
    elif args.then == "refit":
        common.trainer(logger, args.setup).fit(model)
    logger.experiment.config["after"] = os.environ.get("TPU_WORKER_ID")
    note("launcher", version=logger.version)
    if args.fault == "exit":
        sys.exit(3)
