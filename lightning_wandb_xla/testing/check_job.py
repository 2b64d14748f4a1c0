"""The two jobs that ``check`` runs on every rank. They leave what they have seen as files in a folder."""

import os
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import lightning as L
import torch
import wandb
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.testing.check import STEPS, WATCH_FREQ, tag
from lightning_wandb_xla.util import threads, xla

_TIMED_ROUNDS, _TIMED_STEPS = 3, 20
#: A real device needs work to do. The emulated one has a device time in its place.
_WIDTHS = {"tpu": 4096, "emulator": 16, "cpu": 256}


class Model(L.LightningModule):
    count: Tensor

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder, self.linear = folder, nn.Linear(4, 1)
        self.facts: dict[str, object] = {}
        nn.init.zeros_(self.linear.bias)
        self.register_buffer("count", torch.tensor(2.0))

    def training_step(self, batch: Tensor) -> Tensor:
        loss = (self.linear(batch) - 1).square().mean()
        # XLA would compile a plain 0 or 1 into the graph, and the ranks' graphs would differ.
        tags = torch.tensor([tag(self.global_step, self.global_rank)]).to(self.device)
        self.log("tag", loss * 0 + tags[0])
        self.loggers[0].log_metrics({"count": self.count}, self.global_step)  # type: ignore[dict-item]
        self.count.data.add_(2)  # the step's sync reuses the buffer that was logged
        return loss

    def on_train_epoch_start(self) -> None:
        """The set-up does not count: torch-xla's own broadcast has another graph on each rank."""
        if xla.is_running():
            _graph_log().write_text("")

    def on_train_epoch_end(self) -> None:
        if xla.is_running():
            self.facts["graphs"] = re.findall(r"Graph Hash: (\w+)", _graph_log().read_text())

    def test_step(self, batch: Tensor) -> None:
        self.log("test", self.linear(batch).mean(), sync_dist=True)

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(torch.ones(STEPS * self.trainer.world_size, 4))  # type: ignore[arg-type]

    test_dataloader = train_dataloader

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def on_train_end(self) -> None:
        self.facts.update(
            ordinal=self.global_rank,
            pid=os.getpid(),
            device=str(self.device),
            rank=int(rank_zero_only.rank),  # type: ignore[attr-defined]
            writes=bool(wandb.run),
        )
        self.report(f"core-{self.global_rank:06}", self.trainer)

    def report(self, name: str, trainer: L.Trainer) -> None:
        self.facts.update(run=trainer.loggers[0].version, bias=round(self.linear.bias.item(), 4))
        SharedFolder(self.folder).write(name, self.facts)


def train(hardware: str, folder: str) -> None:
    """Fit and test a model. Each rank, and the main process, reports what it has seen."""
    devices: dict[str, Any] = {"accelerator": "tpu"}
    if hardware == "cpu":
        devices = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork"}
    # Each worker logs its graphs to a file of its own, since an emulated one numbers its devices from 0.
    threads.in_forked_child(lambda: os.environ.update(XLA_SAVE_TENSORS_FILE=f"{folder}/graphs-{os.getpid()}"))
    logger = XlaSafeWandbLogger(
        save_dir=folder,
        project="lightning-wandb-xla-check",
        per_core=True,
        watch_model="all",
        watch_log_freq=WATCH_FREQ,
    )
    trainer = L.Trainer(
        logger=logger, default_root_dir=folder, max_epochs=1, log_every_n_steps=1, enable_progress_bar=False, **devices
    )
    model = Model(folder)
    trainer.fit(model)
    model.report("main", trainer)
    trainer.test(model, verbose=False)


def _graph_log() -> Path:
    """Return the file in which torch-xla lists the graphs that the caller's device is given."""
    (device,) = xla.native()._xla_real_devices([xla.native()._xla_get_default_device()])
    return Path(f"{os.environ['XLA_SAVE_TENSORS_FILE']}.{device.partition(':')[2]}")


def time_steps(hardware: str, folder: str) -> None:
    """Report how long a step takes with logging, as a part of one without."""
    with XlaSafeWandbLogger(save_dir=folder) as logger:
        accelerator = hardware.replace("emulator", "tpu")
        fabric = L.Fabric(accelerator=accelerator, loggers=logger)
        fabric.launch(_time_steps, _WIDTHS[hardware], folder)  # type: ignore[arg-type]


def _time_steps(fabric: L.Fabric, width: int, folder: str) -> None:
    layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))
    model, optimizer = fabric.setup(layers, torch.optim.SGD(layers.parameters()))
    batch = torch.ones(2 * width, width).to(fabric.device)

    def seconds(logs: bool) -> float:
        start = time.perf_counter()
        for step in range(_TIMED_STEPS):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            fabric.backward(loss)
            metrics = {f"metric{number}": loss.detach() + number for number in range(2, 7)}
            optimizer.step()
            if logs:
                fabric.log_dict(metrics, step)
        loss.item()  # so that the device is idle again
        return time.perf_counter() - start

    seconds(True)  # to compile
    ratio = statistics.median(seconds(True) / seconds(False) for _ in range(_TIMED_ROUNDS))
    if fabric.local_rank == 0:
        SharedFolder(folder).write("timing", round(ratio, 3))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
