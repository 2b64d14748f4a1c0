"""HARDWARE MODEL ROUNDS: times a training step with no logger, the stock logger and ours.

A machine's pace drifts by more than a logger costs, so they take turns within one ``fit``, a few steps each. Every turn
is one line of ``steps.jsonl``, with a core's mean step time and XLA counters.
"""

import json
import random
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
# After the warm-up, each timed step carries the work that the step before it put off.
WARM_UP, TIMED = 2, 3
SILENT = wandb.Settings(silent=True)


def schedule(rounds):
    """Round 0 pays for the compiles. Watching costs far more than the noise, so it needs only every fifth round."""
    turns = [(0, variant) for variant in ("none", *VARIANTS)]
    for round in range(1, rounds + 1):
        variants = VARIANTS[: 3 if round % 5 else 5]
        turns += [(round, variant) for variant in random.Random(round).sample(variants, len(variants))]
    return turns


def counters(device):
    if device.type != "xla":
        return {}
    import torch_xla.debug.metrics as met

    names = {"compiles": "CompileTime", "executions": "ExecuteTime", "transfers": "TransferFromDeviceTime"}
    return {name: (met.metric_data(metric) or [0])[0] for name, metric in names.items()}


class Model(L.LightningModule):
    """24 tensors, and 10 metrics at every step."""

    def __init__(self, width, turns):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(12)))
        self.turns, self.rows = turns, []

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        loss = self(batch).square().mean()
        self.log_dict({f"metric{i}": loss + (i + 2) for i in range(10)})
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_start(self):
        # Made in the worker, since the stock logger's run would not survive the launch.
        run = wandb.init(reinit="create_new", settings=SILENT) if self.global_rank == 0 else None
        self.kinds = {"stock": [WandbLogger(experiment=run)], "ours": [self.logger], "none": []}

    def on_train_batch_start(self, batch, index):
        turn, step = divmod(index, WARM_UP + TIMED)
        if step == 0 and turn > 0:
            self.end_turn(*self.turns[turn - 1])
        if step == 0 and turn < len(self.turns):
            self.begin_turn(self.turns[turn][1])
        if step == WARM_UP:
            self.before, self.start = counters(self.device), time.perf_counter()

    def begin_turn(self, variant):
        self.trainer.loggers = self.kinds[variant.removesuffix("+watch")]
        self.first = counters(self.device)
        if variant.endswith("watch"):
            self.logger.watch(self, log="all", log_freq=1, log_graph=False)

    def end_turn(self, round, variant):
        ms, after = 1e3 * (time.perf_counter() - self.start) / TIMED, counters(self.device)
        row = {"round": round, "variant": variant, "core": self.global_rank, "ms": ms}
        row |= {name: (after[name] - self.before[name]) / TIMED for name in after}
        if after:
            row["compiles"] = after["compiles"] - self.first["compiles"]
        self.rows.append(row)
        if variant.endswith("watch"):
            self.logger.experiment.unwatch(self)

    def on_train_end(self):
        self.kinds["stock"][0].experiment.finish()
        self.trainer.loggers = self.kinds.pop("ours")
        with open("steps.jsonl", "a") as file:
            file.write("".join(json.dumps(row) + "\n" for row in self.rows))


if __name__ == "__main__":
    hardware, width, turns = HARDWARE[sys.argv[1]], WIDTHS[sys.argv[2]], schedule(int(sys.argv[3]))
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    logger = XlaSafeWandbLogger(settings=SILENT)
    trainer = L.Trainer(logger=logger, max_epochs=1, log_every_n_steps=1, **quiet, **hardware)
    steps = len(turns) * (WARM_UP + TIMED) + 1
    batches = torch.randn(32, width).expand(steps * trainer.num_devices, -1, -1)
    trainer.fit(Model(width, turns), DataLoader(batches))
