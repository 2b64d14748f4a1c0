"""Private names of torch-xla's FSDP, which cuts each parameter into equal, padded parts."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_wandb_xla.upstream.xla import native

_WRAPPERS = re.compile(r"_fsdp_wrapped_module\.|_fpw_module\.")


class Ring(NamedTuple):
    """The cores that hold a parameter between them."""

    rank: int
    size: int
    groups: tuple[tuple[int, ...], ...]


class Shard(NamedTuple):
    #: The name of the whole parameter, in the model as it was before it was wrapped.
    name: str
    ring: Ring
    #: How long the parts are together along their first axis, without the padding.
    length: int
    #: Whether it holds several parameters, which ``flatten_parameters=True`` has joined.
    is_joined: bool


def is_wrapper(module: object) -> bool:
    return any(kind.__name__ == "XlaFullyShardedDataParallel" for kind in type(module).__mro__)


def shards(model: nn.Module) -> dict[int, Shard]:
    """Return what each of the model's sharded parameters is a part of, by the parameter's ``id``."""
    found = {}
    wrappers: list[tuple[str, Any]] = [(name, one) for name, one in model.named_modules() if is_wrapper(one)]
    for prefix, wrapper in wrappers:
        ring = Ring(wrapper.rank, wrapper.world_size, tuple(map(tuple, wrapper.sharding_groups or ())))
        for part in wrapper.sharded_params:
            name = _WRAPPERS.sub("", f"{prefix}.{part._orig_name}").lstrip(".")
            length = math.prod(part._orig_size) if part.dim() == 1 else part._orig_size[0]
            found[id(part)] = Shard(name, ring, length, wrapper.flatten_parameters)
    return found


def all_reduce(kind: str, tensor: Tensor, ring: Ring) -> Tensor:
    import torch_xla.core.xla_model as xm

    return xm.all_reduce(kind, tensor, groups=list(map(list, ring.groups)), pin_layout=False)


@contextlib.contextmanager
def own_order(device: torch.device) -> Iterator[None]:
    """Keep the block's collectives for a graph of their own.

    torch-xla makes each collective depend on the last, back to the end of a sync. If ours were links of the script's
    chain, the two graphs would run each other's collectives.
    """
    native()._set_all_reduce_token(str(device), None)
    try:
        yield
    finally:
        native()._set_all_reduce_token(str(device), None)
