"""Logs pending tensors with a torch-xla that has lost one of the names that deferred reads need."""

import lightning as L
import torch
import torch_xla

from lightning_wandb_xla import XlaSafeWandbLogger

del torch_xla._XLAC._get_xla_tensor_debug_info

with XlaSafeWandbLogger(save_dir="run") as logger:
    fabric = L.Fabric(accelerator="tpu", devices=1, loggers=logger)
    fabric.launch()
    for step in range(2):
        value = torch.tensor(step + 1.0).to("xla") * 2
        logger.log_metrics({"direct": value}, step)
        fabric.log("through Fabric", value, step)
        torch_xla.sync()
