"""The job that ``check`` runs. Each core, and the launcher, leaves a file with what it saw."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import lightning as L
import torch
import wandb
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, TensorDataset

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import xla_graphs
from lightning_wandb_xla.testing.check import STEPS, WATCH_FREQ, tag


class Model(L.LightningModule):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.linear = folder, torch.nn.Linear(4, 1)
        self.facts: dict[str, Any] = {}
        self.graphs_before = 0
        torch.nn.init.zeros_(self.linear.bias)
        self.register_buffer("count", torch.tensor(2.0))

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = (self.linear(batch[0]) - 1).square().mean()
        # XLA would compile a plain 0 or 1 into the graph, and the cores' graphs would differ.
        tags = torch.tensor([tag(self.global_step, self.global_rank)]).to(self.device)
        self.log("tag", loss * 0 + tags[0])
        count: Any = self.get_buffer("count")
        self.loggers[0].log_metrics({"count": count}, self.global_step)
        count.data.add_(2)  # the step's sync reuses the buffer that was logged
        return loss

    def on_train_epoch_start(self) -> None:
        """The set-up does not count: torch-xla's own broadcast has another graph on each core."""
        if self.device.type == "xla":
            self.graphs_before = len(xla_graphs.so_far())

    def on_train_epoch_end(self) -> None:
        if self.device.type == "xla":
            self.facts["graphs"] = xla_graphs.so_far()[self.graphs_before :]

    def test_step(self, batch: Any) -> None:
        self.log("test", self.linear(batch[0]).mean(), sync_dist=True)

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(TensorDataset(torch.ones(STEPS * self.trainer.world_size, 4)))

    test_dataloader = train_dataloader

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def on_train_end(self) -> None:
        where = {"ordinal": self.global_rank, "pid": os.getpid(), "device": str(self.device)}
        self.report(
            f"core-{self.global_rank}",
            self.trainer,
            rank=int(rank_zero_only.rank),
            writes=bool(wandb.run),
            **where,
            **self.facts,
        )

    def report(self, name: str, trainer: L.Trainer, **facts: Any) -> None:
        facts |= {"run": trainer.loggers[0].version, "bias": round(self.linear.bias.item(), 4)}
        (self.folder / name).write_text(json.dumps(facts))


def main(hardware: str, folder: Path) -> None:
    cores: dict[str, Any] = {"accelerator": "tpu"}
    if hardware == "cpu":
        cores = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork"}
    else:
        xla_graphs.record_in_forks(folder)
    watch: dict[str, Any] = {"watch_model": "all", "watch_log_freq": WATCH_FREQ}
    logger = XlaSafeWandbLogger(save_dir=folder, project="lightning-wandb-xla-check", per_core=True, **watch)
    trainer = L.Trainer(
        logger=logger, default_root_dir=folder, max_epochs=1, log_every_n_steps=1, enable_progress_bar=False, **cores
    )
    trainer.fit(model := Model(folder))
    model.report("launcher", trainer)
    trainer.test(model, verbose=False)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
