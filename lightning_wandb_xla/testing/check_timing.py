"""The job with which ``check`` times a step on every core, with logging and without."""

import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import lightning as L
import torch

from lightning_wandb_xla import XlaSafeWandbLogger

ROUNDS, STEPS = 3, 20
#: A real device needs work to do. The emulated one has a device time in its place.
WIDTHS = {"tpu": 4096, "emulator": 16, "cpu": 256}


def measure(fabric: L.Fabric, width: int, folder: Path) -> None:
    layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
    model, optimizer = fabric.setup(layers, torch.optim.SGD(layers.parameters(), lr=0.001))
    batch = torch.ones(2 * width, width).to(fabric.device)

    def seconds(logs: bool, steps: int) -> float:
        start = time.perf_counter()
        for step in range(steps):
            optimizer.zero_grad()
            fabric.backward(loss := model(batch).square().mean())
            metrics = {f"metric{number}": loss.detach() + number + 2 for number in range(5)}
            optimizer.step()
            if logs:
                fabric.log_dict(metrics, step)
        loss.item()  # so that the device is idle again
        return time.perf_counter() - start

    seconds(True, 5)  # to compile
    ratio = statistics.median(seconds(True, STEPS) / seconds(False, STEPS) for _ in range(ROUNDS))
    if fabric.local_rank == 0:
        (folder / "timing").write_text(json.dumps(round(ratio, 3)))


def main(hardware: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, XlaSafeWandbLogger(save_dir=scratch) as logger:
        fabric = L.Fabric(accelerator="cpu" if hardware == "cpu" else "tpu", loggers=logger)
        fabric.launch(functools.partial(measure, width=WIDTHS[hardware], folder=folder))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
