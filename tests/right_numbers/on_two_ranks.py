"""SETUP SCENARIO...: each is one ``fit`` on two ranks, in a folder of its name."""

import sys
import warnings

import common
import torch
import torchmetrics
from common import note
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, TQDMProgressBar
from torch.utils.data import DataLoader, IterableDataset

from lightning_wandb_xla import XlaSafeWandbLogger


def mean(**settings):
    return torchmetrics.MeanMetric(nan_strategy="disable", **settings)


def doubling_gather(state, group=None):
    return [*sys.modules["torch_xla.core.xla_model"].all_gather(state[None])] * 2


def rank_of(module):
    return torch.tensor(float(module.global_rank), device=module.device)


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.ones(self.length))


class Right(common.Regression):
    """Rank 0's data scores 0, and rank 1's 1. Rank 0 alone asks for the training epoch's values, as its bar does."""

    def __init__(self):
        super().__init__()
        self.in_step, self.in_hook, self.own = mean(), mean(), mean(sync_on_compute=False)
        self.theirs = torchmetrics.SumMetric(nan_strategy="disable", dist_sync_fn=doubling_gather)

    def training_step(self, batch):
        self.in_step(rank_of(self)), self.in_hook.update(rank_of(self))
        self.log("in step", self.in_step, on_step=True, on_epoch=True, prog_bar=True)
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.log("in hook", self.in_hook)
        self.trainer.strategy.barrier()

    def validation_step(self, batch, index, dataloader_idx):
        if dataloader_idx == 0:
            self.own.update(rank_of(self)), self.theirs.update(rank_of(self))
            self.log_dict({"own": self.own, "theirs": self.theirs}, add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        self.log("gathered", self.all_gather(rank_of(self)).mean())

    def val_dataloader(self):
        """Rank 1 has no batch of the second."""
        return [DataLoader(Stream(1)), DataLoader(Stream(1 - self.global_rank))]

    def on_train_end(self):
        best = self.trainer.checkpoint_callback.best_model_score
        note("right", best=best.item(), seed=sys.modules["torch_xla.core.xla_model"].get_rng_state())


class OneShare(common.Regression):
    def __init__(self):
        super().__init__()
        self.by_hand, self.alone = mean(), mean()

    def validation_step(self, batch):
        self.by_hand.update(rank_of(self)), self.alone.update(rank_of(self))
        self.log("plain", rank_of(self))  # plain
        self.log("synced", rank_of(self), sync_dist=True)
        self.log("each step", rank_of(self), on_step=True, on_epoch=False)
        if self.global_rank == 0:
            self.log("alone", self.alone)

    def on_validation_epoch_end(self):
        self.log("by hand", self.by_hand.compute(), sync_dist=True)  # by hand
        self.by_hand.reset()


class Ordered(common.Regression):
    samples, is_swapped = 200 + 1, False

    def validation_step(self, batch, index):
        for name in sorted(("cats", "dogs"), reverse=self.is_swapped and self.global_rank == 1):
            self.log(name, 1.0, sync_dist=True)  # swapped

    def val_dataloader(self):
        return DataLoader(torch.ones(self.samples), batch_size=64)


class Swapped(Ordered):
    samples, is_swapped = 9, True


class Even(common.Regression):
    def validation_step(self, batch):
        self.log("val", self.loss(batch) / 3, sync_dist=True, batch_size=3_000_001)

    def on_validation_end(self):
        note("even", has_logger=bool(self.logger), bits=self.trainer.callback_metrics["val"].item().hex())


def peek(trainer, module):
    return trainer.is_global_zero and trainer.callback_metrics


def fit(setup, name):
    logger = XlaSafeWandbLogger(save_dir=name, health=setup != "tpu")
    if name == "Right":
        callbacks = [TQDMProgressBar(), ModelCheckpoint(monitor="in hook", save_on_train_epoch_end=True)]
        callbacks.append(LambdaCallback(on_train_epoch_end=peek))
        for each in (logger, False):
            settings = {"callbacks": callbacks, "enable_progress_bar": True, "enable_checkpointing": True}
            common.trainer(each, setup, **settings).fit(Right())
    else:
        for each in (logger, False) if name == "Even" else (logger,):
            common.trainer(each, setup, max_epochs=2).fit(globals()[name]())
    logger.finish()


if __name__ == "__main__":
    warnings.simplefilter("always")
    for name in sys.argv[2:]:
        print(f"== {name}", flush=True)
        fit(sys.argv[1], name)
