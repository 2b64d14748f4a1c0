"""SETUP [LAST]: all four stages of a job that uses all that the logger offers. Thread LAST sets the rank last."""

import importlib
import os
import sys
import threading
from pathlib import Path

import common
import numpy as np
import wandb
from common import note
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import XLAStrategy
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn
from torch.utils.data import DataLoader, TensorDataset

from lightning_wandb_xla import XlaSafeWandbLogger

common.count_calls(wandb, "init")
common.count_calls(wandb, "_attach")
# Cheap stand-ins for libraries whose first import wandb tracks.
sys.path.append(os.path.abspath("tracked"))
os.makedirs("tracked", exist_ok=True)
for tracked in ("xgboost", "lightgbm"):
    Path("tracked", f"{tracked}.py").touch()

# At module level, so that ddp and ddp_spawn construct it again.
logger = XlaSafeWandbLogger("the-name", "out", project="p", config={"seed": 7}, log_model=True)
logger.log_hyperparams({"early": 1})
note("module", version=logger.version, seed=wandb.config.seed)
_barriers = {}


class OrderedRankWrites(XLAStrategy):
    def setup_distributed(self):
        import torch_xla.runtime as xr

        threads = xr.addressable_device_count()
        barrier = _barriers.setdefault(os.getpid(), threading.Barrier(threads, timeout=60))
        for last in (False, True):
            if (self.global_rank % threads == int(sys.argv[2])) == last:
                super().setup_distributed()
            barrier.wait()


class Chatty(TensorDataset):
    def __getitem__(self, index):
        importlib.import_module("lightgbm")
        print("from a loader")
        wandb.log({"from_loader": 1})
        return super().__getitem__(index)


@rank_zero_only
def only_once():
    note("once")


class Model(common.Regression):
    def prepare_data(self):
        wandb.config.update({"in_prepare_data": self.global_rank})

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("loss", loss, prog_bar=True)
        if self.global_step == 0:
            loss.register_hook(self.in_backward)
        return loss

    def in_backward(self, grad):
        """On XLA, autograd calls this in a thread of its own."""
        note("backward", ordinal=self.global_rank, rank=int(rank_zero_only.rank))
        wandb.log({"in_backward": grad + self.global_rank})

    def train_dataloader(self):
        self.trainer.strategy.barrier()  # so that Lightning patches DataLoader for sibling threads at the same time
        return self.loader(Chatty(common.X, common.Y), num_workers=1, multiprocessing_context="fork")

    def on_train_start(self):
        rank, run = self.global_rank, self.logger.experiment
        importlib.import_module("xgboost")
        if rank < 2 and sys.argv[2:] == ["1"]:
            importlib.import_module("sklearn")
        only_once()
        rank_zero_warn(f"warned by {rank}")
        print(f"printed by {rank}\n", end="")
        seen = []
        helper = threading.Thread(target=lambda: seen.append(int(rank_zero_only.rank)))
        helper.start()
        helper.join()
        identity = {"id": run.id, "name": run.name, "dir": run.dir, "seed": run.config["seed"]}
        ranks = {"rank": int(rank_zero_only.rank), "plain": type(rank_zero_only.rank) is int, "helper": seen[0]}
        note("core", ordinal=rank, version=self.logger.version, has_run=wandb.run is not None, **identity, **ranks)
        run.config.update({f"config_{rank}": 1})
        run.summary[f"summary_{rank}"] = 1
        run.log({"direct": rank})
        wandb.log({"plain": rank})
        wandb.config.update({f"plain_{rank}": 1})
        self.logger.log_image("image", [np.full((4, 4, 3), rank, np.uint8)])
        self.logger.log_audio("audio", [np.zeros(16)], sample_rate=[8000])
        self.logger.log_text("text", ["word"], [[f"rank {rank}"]])

    def on_train_end(self):
        note("loader", restored=not hasattr(DataLoader.__init__, "__wrapped__"))
        note("weights", values=self.linear.weight.detach().cpu().flatten().tolist())
        if sys.argv[1] in ("tpu", "ddp_spawn", "ddp_fork"):
            self.logger.finish()  # from a worker, so it must end nothing


if __name__ == "__main__":
    parent = os.getppid()
    extra = {"strategy": OrderedRankWrites()} if sys.argv[2:] else {}
    checkpoint = ModelCheckpoint(monitor="val")
    loggers = [logger, CSVLogger("csv"), TensorBoardLogger("tb")]
    settings = {"max_epochs": 2, "callbacks": [checkpoint], "enable_checkpointing": True, "enable_progress_bar": True}
    trainer, model = common.trainer(loggers, sys.argv[1], **settings, **extra), Model()
    trainer.fit(model)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        weights, metrics = model.linear.weight.detach().cpu().flatten().tolist(), trainer.callback_metrics
        note(
            "launcher",
            version=logger.version,
            best=checkpoint.best_model_path,
            weights=weights,
            tag=float(metrics["tag"]),
        )
    trainer.loggers = [logger]
    trainer.validate(model, verbose=False)
    trainer.test(model, verbose=False)
    trainer.predict(model, return_predictions=False)
    # Under ddp either rank may exit first. The harder order is this one, where the run has ended before rank 1 does.
    if os.environ.get("LOCAL_RANK") == "1":
        common.wait_until(lambda: os.getppid() != parent, "the launcher never ended")
