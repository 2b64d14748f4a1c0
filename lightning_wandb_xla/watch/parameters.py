"""Which of a model's parameters ``watch`` can measure, under which names, and why it cannot the others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import wandb
from torch import Tensor, nn

from lightning_wandb_xla.upstream import torch, xla, xla_fsdp

NOT_ALL = (
    "sharded parameters such as {!r} unless it knows that every rank watches them. Call watch() on every rank, or give"
    " the logger watch_model=, which a TPU pod needs"
)
_SPMD = (
    "an SPMD model on several hosts unless it knows that each host watches it. Call watch() before the model is moved"
    " to the device, or give the logger watch_model="
)


class Named(NamedTuple):
    name: str
    tensor: Tensor
    shard: xla_fsdp.Shard | None = None


def visible(
    model: nn.Module, sees_spmd: bool, sees_fsdp: bool | None, cannot: Callable[[str, str], None]
) -> list[Named]:
    """Return the parameters to measure, but for DTensors. ``cannot(cause, what)`` hears of each that is left out.

    XLA's shards need every core. ``sees_fsdp`` is None while we may yet learn that every core watches.
    """
    found, parts = [], xla_fsdp.shards(model)
    for name, parameter in model.named_parameters():
        shard = parts.get(id(parameter))
        name = name if shard is None else shard.name
        if parameter.is_complex():
            cannot("complex", f"complex parameters such as {name!r}")
        elif torch.is_dtensor(parameter):
            continue
        elif shard is not None and not shard.is_joined:
            if sees_fsdp:
                found.append(Named(name, parameter, shard))
            elif sees_fsdp is not None:
                cannot("not all", NOT_ALL.format(name))
        elif torch.is_sharded(parameter):
            cannot("sharded", f"parameters such as {name!r}, which FSDP or DeepSpeed has flattened or cut up")
        elif not sees_spmd and xla.is_spmd() and xla.holds(parameter):
            cannot("spmd", _SPMD)
        elif parameter.numel():
            found.append(Named(name, parameter))
    return found


def graph(model: nn.Module) -> Any:
    """Return the model's layers and their parameters' shapes, for ``log_graph``."""
    layers = wandb.Graph("torch")
    for name, module in model.named_modules():
        if name and next(module.children(), None) is None:
            shapes = [(key, list(parameter.shape)) for key, parameter in module.named_parameters()]
            sizes = [parameter.numel() for parameter in module.parameters()]
            layers.add_node(id=name, name=name, class_name=str(module), parameters=shapes, num_parameters=sizes)
    return layers
