"""Measures what a row costs the host, and how the time to compile ``watch`` grows. Writes ``calls.jsonl``."""

import json
import time
from pathlib import Path

import torch
import wandb
from lightning.pytorch.loggers import WandbLogger

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.metrics import histogram_xla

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


def compile_time(count):
    tensors = [torch.randn(SHAPES[i % len(SHAPES)]).to("xla") for i in range(count)]
    start = time.perf_counter()
    histogram_xla.compute(tensors).cpu()
    return time.perf_counter() - start


if __name__ == "__main__":
    rounds = [[row_cost(kind) for kind in (None, WandbLogger, XlaSafeWandbLogger)] for _ in range(5)]
    costs = {"stock": [stock - idle for idle, stock, _ in rounds], "ours": [ours - idle for idle, _, ours in rounds]}
    compile_time(1)  # for the start of the compiler
    Path("calls.jsonl").write_text(json.dumps({**costs, "compile": [compile_time(10), compile_time(100)]}))
