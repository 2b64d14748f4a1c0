"""What several features need to know of torch's tensors, its compiler and its dispatcher."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_wandb_xla.util.patch import F
from lightning_wandb_xla.util.threads import never_freed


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


def replace_kernels(
    namespace: str, dispatch_key: str, with_keyset: bool = False, **kernels: Callable[..., object]
) -> None:
    """Replace them for good, since a kernel cannot be removed while a thread may be in it."""
    library = torch.library.Library(namespace, "IMPL")
    never_freed.append(library)  # its kernels would go with it
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is overridden
        for name, kernel in kernels.items():
            library.impl(name, kernel, dispatch_key, with_keyset=with_keyset)
