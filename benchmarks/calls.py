"""Times single calls on the CPU, and how cost grows with ten times the load. Writes ``calls.json``."""

import json
import statistics
import time
from pathlib import Path

import psutil
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger

from lightning_wandb_xla import XlaSafeWandbLogger


def new(kind):
    return kind(settings=wandb.Settings(silent=True))


def metrics(count):
    return {f"metric{i}": i + 0.5 for i in range(count)}


def call_time(kind):
    """Microseconds on the training thread, with a step's worth of work between calls."""
    logger, row, work, times = new(kind), metrics(10), torch.randn(384, 384), []
    for step in range(400):
        torch.mm(work, work)
        start = time.perf_counter()
        logger.log_metrics(row, step)
        times.append(time.perf_counter() - start)
    wandb.finish()
    return 1e6 * statistics.median(times)


def total_time(steps=1000, keys=10, tensors=0):
    """Seconds until wandb has it all."""
    with new(XlaSafeWandbLogger) as logger:
        row, model = metrics(keys), torch.nn.ParameterList(torch.randn(1000) for _ in range(max(tensors, 1)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        logger.watch(model, "parameters" if tensors else None, 1, log_graph=False)
        start = time.perf_counter()
        for step in range(steps):
            optimizer.step()
            logger.log_metrics(row, step)
        logger.finalize("success")
        return time.perf_counter() - start


def growth(name, small, **fixed):
    return [total_time(**{name: 10 * small}, **fixed) / total_time(**{name: small}, **fixed) for _ in range(3)]


def memory():
    """Resident megabytes after each 20,000 of 100,000 rows, logged as fast as can be."""
    with new(XlaSafeWandbLogger) as logger:
        row, sizes = metrics(10), []
        for step in range(1, 100_001):
            logger.log_metrics(row, step)
            if step % 20_000 == 0:
                sizes.append(psutil.Process().memory_info().rss / 2**20)
        return sizes


if __name__ == "__main__":
    stock, ours = zip(*((call_time(WandbLogger), call_time(XlaSafeWandbLogger)) for _ in range(7)), strict=True)
    growths = {
        "steps": growth("steps", 1000),
        "metrics": growth("keys", 10),
        "tensors": growth("tensors", 24, steps=30),
    }
    Path("calls.json").write_text(json.dumps({"stock": stock, "ours": ours, "growth": growths, "memory": memory()}))
