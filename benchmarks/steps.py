"""HARDWARE MODEL ROUNDS: times a training step with no logger, the stock logger and ours, in turn.

Each ``fit`` appends one line to ``steps.jsonl``: ordinal 0's mean step time, and each core's XLA counters.
"""

import json
import sys
import time

import lightning as L
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from torch.utils.data import DataLoader

from lightning_wandb_xla import XlaSafeWandbLogger

WIDTHS = {"small": 32, "wide": 512}
HARDWARE = {
    "xla": {"accelerator": "tpu", "devices": 1},
    "4x1": {"accelerator": "tpu", "devices": 4},
    "cpu": {"accelerator": "cpu", "devices": 1},
    "ddp": {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork"},
}
VARIANTS = ("none", "stock", "ours", "stock+watch", "ours+watch")
WARM_UP = 5


def counters(device):
    if device.type != "xla":
        return {}
    import torch_xla.debug.metrics as met

    names = {"compiles": "CompileTime", "executions": "ExecuteTime", "transfers": "TransferFromDeviceTime"}
    return {name: (met.metric_data(metric) or [0])[0] for name, metric in names.items()}


class Model(L.LightningModule):
    """24 tensors, and 10 metrics at every step."""

    def __init__(self, width, variant):
        super().__init__()
        self.variant = variant
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(12)))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        loss = self(batch).square().mean()
        self.log_dict({f"metric{i}": loss + (i + 2) for i in range(10)})
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_start(self):
        if self.variant.endswith("watch"):
            self.logger.watch(self, log="all", log_freq=1, log_graph=False)
        self.first = self.settled()

    def on_train_batch_start(self, batch, index):
        if index == WARM_UP:
            self.before, self.start = self.settled(), time.perf_counter()

    def on_train_end(self):
        after, steps = self.settled(), self.global_step - WARM_UP
        row = {
            "variant": self.variant,
            "core": self.global_rank,
            "ms": 1e3 * (time.perf_counter() - self.start) / steps,
        }
        row |= {name: (after[name] - self.before[name]) / steps for name in after}
        if after:
            row["compiles"] = after["compiles"] - self.first["compiles"]
        with open("steps.jsonl", "a") as file:
            file.write(json.dumps(row) + "\n")

    def settled(self):
        """Work that was put off still counts, so wait for the device and for our thread."""
        if self.device.type == "xla":
            sys.modules["torch_xla"].core.xla_model.wait_device_ops()
        if self.logger:
            self.logger.finalize("success")
        return counters(self.device)


def fit(hardware, width, variant):
    kind = {"stock": WandbLogger, "ours": XlaSafeWandbLogger}.get(variant.split("+")[0])
    logger = kind(settings=wandb.Settings(silent=True)) if kind else False
    if kind:
        _ = logger.experiment  # or the stock logger would make its run in a worker
    slow = variant.endswith("watch") or width > 100 or hardware == "4x1"
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = L.Trainer(logger=logger, max_epochs=1, log_every_n_steps=1, **quiet, **HARDWARE[hardware])
    data = DataLoader(torch.randn((WARM_UP + (20 if slow else 200)) * trainer.num_devices, 32, width), batch_size=1)
    trainer.fit(Model(width, variant), data)
    wandb.finish()


if __name__ == "__main__":
    wandb.setup()  # the stock logger cannot start XLA workers without it
    for round in range(int(sys.argv[3])):
        for variant in VARIANTS if round % 2 == 0 else reversed(VARIANTS):
            fit(sys.argv[1], WIDTHS[sys.argv[2]], variant)
