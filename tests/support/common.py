"""What the test jobs share."""

import gc
import json
import os
import time
from unittest import mock

import torch
from lightning_utilities.core.imports import RequirementCache, package_available
from torch.utils.data import DataLoader, TensorDataset

# A job is mostly imports. torchmetrics would spend a third of it on libraries that a user need not have.
_UNUSED = ("scipy", "matplotlib", "transformers>=4.4.0")
_installed, _found = RequirementCache.__bool__, package_available
with (
    mock.patch.object(RequirementCache, "__bool__", lambda one: one.requirement not in _UNUSED and _installed(one)),
    mock.patch("lightning_utilities.core.imports.package_available", lambda name: name not in _UNUSED and _found(name)),
):
    import lightning as L
gc.freeze()  # or each process would walk through all that was imported as it exits

_generator = torch.Generator().manual_seed(0)
X = torch.randn(64, 4, generator=_generator)
Y = X @ torch.randn(4, 1, generator=_generator)
GLOBAL_BATCH, LR = 16, 0.1
#: wandb 0.28 says this of the default `resume="allow"`, to the stock logger too.
OFFLINE_RESUME = "WARNING `resume` will be ignored"
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def note(kind, **facts):
    """Tell the test. One appending write, so that the lines of several processes do not mix."""
    if path := os.environ.get("JOB_NOTES"):
        with open(path, "a") as file:
            file.write(json.dumps({"kind": kind, "pid": os.getpid(), **facts}, default=str) + "\n")


def wait_until(condition, complaint):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.02)


def wait_for(name):
    """Until ``Job.tell(name)``, or another core's ``tell(name)``."""
    wait_until(lambda: os.path.exists(f"{os.environ['JOB_NOTES']}.{name}"), f"never told {name}")


def tell(name):
    open(f"{os.environ['JOB_NOTES']}.{name}", "w").close()


def count_calls(owner, name):
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        note(name)
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def sgd_by_hand(epochs):
    """The weights and the loss after full-batch SGD. No autograd, which would break it in forked workers."""
    weight, bias = torch.zeros(4, 1), 0.0
    for _ in range(epochs):
        for x, y in zip(X.split(GLOBAL_BATCH), Y.split(GLOBAL_BATCH), strict=True):
            slope = 2 * (x @ weight + bias - y) / GLOBAL_BATCH
            weight, bias = weight - LR * x.T @ slope, bias - LR * slope.sum()
    return weight.flatten().tolist(), ((X @ weight + bias - Y) ** 2).mean().item()


class Regression(L.LightningModule):
    """Four steps an epoch on any number of cores. It logs ``tag``, which is 100 x step + ordinal."""

    def __init__(self, lr: float = LR):
        super().__init__()
        self.save_hyperparameters()
        self.linear = torch.nn.Linear(4, 1)
        torch.nn.init.zeros_(self.linear.weight)
        torch.nn.init.zeros_(self.linear.bias)

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])

    def training_step(self, batch):
        self.log("tag", 100.0 * self.global_step + self.global_rank)
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val", self.loss(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test", self.loss(batch), sync_dist=True)

    def predict_step(self, batch):
        return self.linear(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)

    def loader(self, dataset=None, **kwargs):
        dataset, world = dataset or TensorDataset(X, Y), self.trainer.world_size
        sampler = torch.utils.data.DistributedSampler(dataset, world, self.global_rank, shuffle=False)
        return DataLoader(dataset, batch_size=GLOBAL_BATCH // world, sampler=sampler, **kwargs)

    def train_dataloader(self):
        return self.loader()

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


def hardware(setup):
    """Trainer or Fabric arguments for ``tpu``, ``tpu1``, ``cpu`` or a DDP strategy's name."""
    if setup.startswith("ddp"):
        return {"accelerator": "cpu", "devices": 2, "strategy": setup}
    return {"accelerator": setup[:3], "devices": "auto" if setup == "tpu" else 1}


def trainer(logger, setup="cpu", **kwargs):
    defaults = {"max_epochs": 1, "log_every_n_steps": 1, "enable_checkpointing": False, **QUIET, **hardware(setup)}
    return L.Trainer(logger=logger, **{**defaults, **kwargs})


def tags(steps):
    """What ``series("tag")`` is if each step was logged once, by ordinal 0."""
    return [(step, 100.0 * step) for step in (range(steps) if isinstance(steps, int) else steps)]
