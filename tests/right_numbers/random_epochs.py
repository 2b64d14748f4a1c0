"""SETUP PRECISION SEED...: validates on random shards, one loader for each seed, with our logger and with none."""

import random
import sys

import common
import lightning as L
import torch
import torchmetrics
from common import note
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryF1Score, BinaryRecall

from lightning_wandb_xla import XlaSafeWandbLogger


def shards(seed, precision, ranks):
    """Each rank's scores and labels. bfloat16 holds the scores exactly, and fails only on a sum of many."""
    pick = random.Random(seed)
    sizes = [pick.randint(1, 11) + 560 * (precision != "32-true") for _ in range(ranks)]
    sizes[1] += sum(sizes) % 2 == 0  # so that the mean of the counts is no integer
    return [
        (torch.tensor([pick.randint(1, 63) / 64 for _ in range(size)]), torch.tensor(pick.choices([0, 1], k=size)))
        for size in sizes
    ]


class Spread(torchmetrics.Metric):
    """It has a list that is joined, a list that is not, and a tensor for each rank."""

    def __init__(self):
        super().__init__()
        self.add_state("scores", [], "cat")
        self.add_state("batches", [], None)
        self.add_state("count", torch.tensor(0), None)

    def update(self, scores):
        self.scores.append(scores)
        self.count += len(scores)
        if not self.batches or scores.is_xla:  # under DDP, lists of unequal length hang
            self.batches.append(scores[:1] * 0 + (not self.batches))

    def compute(self):
        scores = torchmetrics.utilities.dim_zero_cat(self.scores)
        return scores.max() - scores.min() + len(scores) + self.count.sum() + torch.cat(self.batches).sum()


def objects():
    collection = torchmetrics.MetricCollection(
        {"f1": BinaryF1Score(validate_args=False), "recall": BinaryRecall(validate_args=False)}
    )
    highest, lowest = (kind(nan_strategy="disable") for kind in (torchmetrics.MaxMetric, torchmetrics.MinMetric))
    others = {"mse": torchmetrics.MeanSquaredError(), "spread": Spread(), "range": highest - lowest}
    return torch.nn.ModuleDict({"collection": collection, **others})


class Model(L.LightningModule):
    def __init__(self, seeds, precision):
        super().__init__()
        self.seeds, self.precision = seeds, precision
        self.objects = torch.nn.ModuleList(objects() for _ in seeds)

    def val_dataloader(self):
        ranks = self.trainer.world_size
        own = [TensorDataset(*shards(seed, self.precision, ranks)[self.global_rank]) for seed in self.seeds]
        return [DataLoader(data, batch_size=4 if self.precision == "32-true" else 2) for data in own]

    def validation_step(self, batch, index, dataloader_idx=0):
        (scores, labels), metrics = batch, self.objects[dataloader_idx]
        self.log("mean", scores.mean(), sync_dist=True)
        self.log("sum", scores.sum(), sync_dist=True, reduce_fx="sum")
        self.log("number", 1001.0, sync_dist=True)
        if self.precision == "32-true":  # a metric's own arithmetic is in the device's precision
            metrics["collection"].update(scores, labels), metrics["mse"].update(scores, labels.float())
            metrics["spread"].update(scores), metrics["range"].update(scores)
            self.log_dict(metrics["collection"])
            self.log_dict({name: metrics[name] for name in ("mse", "spread", "range")})

    def on_validation_end(self):
        monitored = {key: value.item() for key, value in self.trainer.callback_metrics.items()}
        note("with ours" if self.logger else "with none", rank=self.global_rank, monitored=monitored)


if __name__ == "__main__":
    setup, precision, *seeds = sys.argv[1:]
    for logger in (XlaSafeWandbLogger(per_core=True), False):
        trainer = common.trainer(logger, setup, precision=precision, use_distributed_sampler=False)
        trainer.validate(Model(list(map(int, seeds)), precision), verbose=bool(logger))
        seeds = seeds[:2]
