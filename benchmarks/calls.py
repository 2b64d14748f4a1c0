"""Measures the host's cost of a row and of ``health``, and the time to compile ``watch``. Writes ``calls.jsonl``."""

import json
import time
from pathlib import Path

import lightning as L
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.watch import histogram_xla

ROWS = 200
SHAPES = [(64, 64), (64,), (256, 64), (64, 256), (256,)]


def row_cost(kind):
    """Milliseconds of this process's CPU time, in all its threads, with a short step's wait after each row."""
    logger, row = kind and kind(settings=wandb.Settings(silent=True)), {f"metric{i}": i + 0.5 for i in range(5)}
    if logger:
        logger.log_metrics(row, 0)
    start = time.process_time()
    for step in range(ROWS):
        if logger:
            logger.log_metrics(row, step)
        time.sleep(0.01)
    if logger:
        logger.finalize("success")
    cost = time.process_time() - start
    wandb.finish()
    return 1e3 * cost / ROWS


def step_cost(**options):
    """The same for a tiny step that logs a row, with 30 ms of waiting in each."""
    with XlaSafeWandbLogger(settings=wandb.Settings(silent=True), **options) as logger:
        fabric, model = L.Fabric(accelerator="cpu", loggers=logger), torch.nn.Linear(1, 1)
        _, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0))
        for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(30 + ROWS // 2, 1))):
            if step == 30:
                start = time.process_time()
            model(batch).backward()
            optimizer.step()
            fabric.log("loss", 0.5, step)
            time.sleep(0.03)
        return 1e3 * (time.process_time() - start) / (ROWS // 2)


def compile_time(count):
    tensors = [torch.randn(SHAPES[i % len(SHAPES)]).to("xla") for i in range(count)]
    start = time.perf_counter()
    histogram_xla.compute(tensors).cpu()
    return time.perf_counter() - start


if __name__ == "__main__":
    rounds = [[row_cost(kind) for kind in (None, WandbLogger, XlaSafeWandbLogger)] for _ in range(5)]
    costs = {"stock": [stock - idle for idle, stock, _ in rounds], "ours": [ours - idle for idle, _, ours in rounds]}
    compile_time(1)  # it starts the compiler, and XLA's counters
    costs["health"] = [step_cost(health=True, stall_timeout=600) - step_cost() for _ in range(5)]
    Path("calls.jsonl").write_text(json.dumps({**costs, "compile": [compile_time(10), compile_time(100)]}))
