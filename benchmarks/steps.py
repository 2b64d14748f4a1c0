"""HARDWARE ROUNDS STEPS SCRIPT...: times a training step with no logger, the stock logger and ours.

A machine's pace drifts, so in each round every variant trains once, in shuffled order. Each turn is one line of
``steps.jsonl``.
"""

import json
import random
import sys
import time

import lightning as L
import torch
import wandb
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from torch.utils.data import DataLoader

from lightning_wandb_xla import XlaSafeWandbLogger

HARDWARE = {
    "xla": {"accelerator": "tpu", "devices": 1},
    "two cores": {"accelerator": "tpu", "devices": "auto"},
    "cpu": {"accelerator": "cpu", "devices": 1},
}
#: The script that is timed with no logger for each, where that is not "plain".
BASES = {"fabric": "fabric", "calls": "calls", "long": "long", "many": "many"}
#: In a long step, the seconds that the host takes to trace the forward pass, and then the rest.
BEFORE_LOG, AFTER_LOG = 2.5, 1.2
WARM_UP, WORDS = 3 if "long" in sys.argv else 10, 64
BATCH = torch.randint(WORDS, (4, 8))


class Transformer(torch.nn.Module):
    """One layer, 32 wide: 15 tensors."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(WORDS, 32), torch.nn.Linear(32, WORDS)
        self.layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)

    def forward(self, words):
        logits = self.head(self.layer(self.embed(words)))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), words.flatten())


def metrics_of(loss, script):
    return {f"metric{i}": loss.detach() + (i + 2) for i in range(50 if script in ("many", "calls") else 5)}


class Stopwatch:
    """It starts and stops on an idle device, so work that was only put off is counted."""

    def __init__(self, turn, steps):
        self.turn, self.steps = turn, steps

    def before_step(self, step, device, rank):
        if step not in (WARM_UP, WARM_UP + self.steps):
            return
        if device.type == "xla":
            sys.modules["torch_xla.core.xla_model"].wait_device_ops()
        if step == WARM_UP:
            self.start = time.perf_counter()
        elif rank == 0:
            with open("steps.jsonl", "a") as file:
                print(json.dumps({**self.turn, "ms": 1e3 * (time.perf_counter() - self.start) / self.steps}), file=file)


class Module(L.LightningModule):
    def __init__(self, script, stopwatch):
        super().__init__()
        self.model, self.script, self.stopwatch = Transformer(), script, stopwatch

    def on_train_start(self):
        if self.script == "watch":  # wandb's own sees nothing if it is called before the model is on the device
            self.logger.watch(self.model, log="all", log_freq=1, log_graph=False)

    def on_train_batch_start(self, batch, index):
        self.stopwatch.before_step(index, self.device, self.global_rank)

    def training_step(self, batch):
        metrics = metrics_of(loss := self.model(batch), self.script)
        self.log("metric0", metrics.pop("metric0"), prog_bar=self.script == "bar", sync_dist=self.script == "sync_dist")
        self.log_dict(metrics)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def with_fabric(fabric, stopwatch, script):
    model = Transformer().to(fabric.device)  # on one XLA device, `setup` would leave the optimizer the old parameters
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
    for step in range(WARM_UP + stopwatch.steps + 1):
        stopwatch.before_step(step, fabric.device, fabric.global_rank)
        optimizer.zero_grad()
        metrics = metrics_of(loss := model(BATCH.to(fabric.device)), script)
        if not fabric.loggers:  # Fabric would read them even with no logger
            fabric.log = fabric.log_dict = lambda *args: None
        if script == "long":
            time.sleep(BEFORE_LOG)
            fabric.log("loss", loss, step)
            time.sleep(AFTER_LOG)
        fabric.backward(loss)
        optimizer.step()
        if script == "fabric":
            fabric.log_dict(metrics, step)
        elif script == "calls":
            for name, value in metrics.items():
                fabric.log(name, value, step)


def take_turn(hardware, stopwatch, script, kind):
    options = {"settings": wandb.Settings(silent=True)}
    options |= {"health": True, "stall_timeout": 600} if script == "health" else {}
    loggers = [] if kind == "none" else [(WandbLogger if kind == "stock" else XlaSafeWandbLogger)(**options)]
    loggers += [CSVLogger("csv")] if script == "csv" else []
    if script in ("fabric", "calls", "long"):
        L.Fabric(loggers=loggers, **hardware).launch(with_fabric, stopwatch, script)
    else:
        bar = {"callbacks": [TQDMProgressBar()]} if script == "bar" else {"enable_progress_bar": False}
        quiet = {"enable_model_summary": False, "enable_checkpointing": False, **bar}
        trainer = L.Trainer(
            logger=loggers, max_epochs=1, log_every_n_steps=50 if script == "default" else 1, **quiet, **hardware
        )
        batches = BATCH.expand((WARM_UP + stopwatch.steps + 1) * trainer.num_devices, -1, -1)
        trainer.fit(Module(script, stopwatch), DataLoader(batches, batch_size=None))
    wandb.finish()


if __name__ == "__main__":
    name, rounds, steps, *scripts = sys.argv[1:]
    kinds = ("ours",) if name == "two cores" else ("stock", "ours")  # the stock logger fails there
    variants = [(script, kind) for script in scripts for kind in kinds if (script, kind) != ("health", "stock")]
    variants += sorted({(BASES.get(script, "plain"), "none") for script in scripts})
    for round in range(int(rounds)):
        for script, kind in random.Random(round).sample(variants, len(variants)):
            turn = {"round": round, "script": script, "kind": kind}
            take_turn(HARDWARE[name], Stopwatch(turn, int(steps)), script, kind)
