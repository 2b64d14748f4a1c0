"""What several features need to know of torch's tensors and its compiler."""

import functools
import sys
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

F = TypeVar("F", bound=Callable[..., object])


def not_compiled(function: F) -> F:
    """Keep ``torch.compile`` from tracing into it. ``torch.compiler.disable`` would import the compiler."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if "torch._dynamo" in sys.modules:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, call)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_sharded(parameter: Tensor) -> bool:
    """Whether this process holds only a part of it: DTensor, FSDP, XLA FSDP, ZeRO-3 or Megatron."""
    marks = ("placements", "_is_flat_param", "_fsdp_flattened", "_is_sharded", "ds_id")
    return any(hasattr(parameter, mark) for mark in marks) or getattr(parameter, "tensor_model_parallel", False)
