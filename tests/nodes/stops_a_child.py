"""In training, the script forks a process that gets SIGTERM. That has inherited Lightning's handler."""

import multiprocessing
import signal

import common
from lightning.pytorch.callbacks import LambdaCallback

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.job import failures


def get_sigterm(trainer):
    signal.raise_signal(signal.SIGTERM)
    common.note("child", has_heard=trainer.received_sigterm)


def fork(trainer, model):
    (child := multiprocessing.get_context("fork").Process(target=get_sigterm, args=[trainer])).start()
    child.join()
    common.note("parent", causes=failures.on_this_host(trainer.logger._session._context.folder))


common.trainer(XlaSafeWandbLogger(), callbacks=[LambdaCallback(on_train_epoch_start=fork)]).fit(common.Regression())
