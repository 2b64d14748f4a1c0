"""In training, the script forks a process that gets SIGTERM. That has inherited Lightning's handler."""

import multiprocessing
import signal

import common
from internals import session_of
from lightning.pytorch.callbacks import LambdaCallback

from lightning_wandb_xla import XlaSafeWandbLogger


def get_sigterm(trainer):
    signal.raise_signal(signal.SIGTERM)
    common.note("child", has_heard=trainer.received_sigterm)


def fork(trainer, model):
    (child := multiprocessing.get_context("fork").Process(target=get_sigterm, args=[trainer])).start()
    child.join()
    common.note(
        "parent",
        causes=[cause for status in session_of(trainer.logger).job.local_statuses() for cause in status.causes],
    )


common.trainer(XlaSafeWandbLogger(), callbacks=[LambdaCallback(on_train_epoch_start=fork)]).fit(common.Regression())
