"""Fabric with FSDP2 on several nodes. The same command starts the job, and resumes it after preemption. On each node:

torchrun --nnodes 2 --node-rank 0 --nproc-per-node 1 --master-addr NODE0 fabric_fsdp2.py /shared/checkpoints
"""

import argparse
import os
from pathlib import Path

import lightning as L
import torch
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lightning_wandb_xla import XlaSafeWandbLogger


def shard(model, mesh):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


def train(fabric, folder, steps):
    fabric.seed_everything(0)
    model = fabric.setup(torch.nn.Sequential(torch.nn.Linear(4, 15), torch.nn.ReLU(), torch.nn.Linear(15, 1)))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if saved := sorted(folder.glob("*/meta.pt")):  # Fabric writes that file last, so its folder is whole
        fabric.load(saved[-1].parent, state)
    for step in range(state["step"], steps):
        numbers = torch.Generator().manual_seed(step * fabric.world_size + fabric.global_rank)
        batch = torch.randn(8, 4, generator=numbers).to(fabric.device)
        optimizer.zero_grad()
        fabric.backward(loss := (model(batch) - batch.sum(1, keepdim=True)).square().mean())
        optimizer.step()
        fabric.log("train/loss", loss, step)
        state["step"] = step + 1
        if state["step"] % 4 == 0:
            fabric.save(folder / f"step-{state['step']:08d}", state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="for checkpoints; every node must see it")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    logger = XlaSafeWandbLogger(
        project="recipes",
        resume_from_checkpoint=options.folder,
        watch_model="gradients",
        watch_log_freq=2,
        stall_timeout=600,
    )
    nodes, devices = int(os.environ["GROUP_WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    strategy = ModelParallelStrategy(shard, data_parallel_size=nodes * devices, tensor_parallel_size=1)
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    fabric = L.Fabric(accelerator=accelerator, devices=devices, num_nodes=nodes, strategy=strategy, loggers=logger)
    fabric.launch(train, options.folder, options.steps)
