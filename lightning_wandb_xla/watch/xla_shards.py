"""Private names of torch-xla's two ways to shard a tensor. Nothing here imports torch-xla until a tensor is measured.

FSDP cuts each parameter into equal, padded parts. SPMD has public names too, but they need a tensor's mesh, which a
tensor does not remember.
"""

import math
import re
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_wandb_xla.util import nested
from lightning_wandb_xla.util.xla import native, runtime

# FSDP


class Ring(NamedTuple):
    """The ranks that hold a parameter between them."""

    rank: int
    size: int
    groups: tuple[tuple[int, ...], ...]


#: Holds a tensor that is not sharded.
ALONE = Ring(0, 1, ())


class Shard(NamedTuple):
    """One rank's part of a parameter."""

    ring: Ring
    #: How long the parts are together along their first axis, without the padding.
    length: int
    #: Whether it holds several parameters, which ``flatten_parameters=True`` has joined.
    is_joined: bool


def is_fsdp(module: object) -> bool:
    return nested.is_a(module, "XlaFullyShardedDataParallel")


def name_before_fsdp(name: str) -> str:
    """Return the name that a parameter had before the model was wrapped. Any other name stays as it is.

    >>> name_before_fsdp("_fsdp_wrapped_module.head._fsdp_shard_FSDP_SHARD_SEPARATOR_bias")
    'head.bias'
    """
    return re.sub(r"\b_(fsdp_shard|fsdp_wrapped_module|fpw_module)\.", "", name.replace("_FSDP_SHARD_SEPARATOR_", "."))


def find_fsdp_shards(model: Any) -> dict[Tensor, Shard]:
    """Return what each of the model's sharded parameters is a part of."""
    found = {}
    for wrapper in filter(is_fsdp, model.modules()):
        ring = Ring(wrapper.rank, wrapper.world_size, tuple(map(tuple, wrapper.sharding_groups or ())))
        for part in wrapper.sharded_params:
            length = math.prod(part._orig_size) if part.dim() == 1 else part._orig_size[0]
            found[part] = Shard(ring, length, wrapper.flatten_parameters)
    return found


# SPMD


def sharding(tensor: Tensor) -> str:
    """Return XLA's text for how a tensor is split. It is empty if every device holds all of it."""
    text = native()._get_xla_sharding_spec(tensor)
    return text if "devices=" in text else ""


def holders(sharding: str) -> np.ndarray:
    """Return one device for each shard, with an axis for each of the tensor's.

    XLA lists the devices, or abbreviates a transposed range. Devices with the same shard lie along an added last axis.

    >>> holders("{devices=[2,2]3,2,1,0}").tolist()
    [[3, 2], [1, 0]]
    >>> holders("{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}").tolist()
    [[0], [1]]
    """
    (groups,) = re.findall(r"devices=\[([\d,]+)\](?:([\d,]+)|<=\[([\d,]+)\](?:T\(([\d,]+)\))?)", sharding)
    grid, listed, shape, axes = ([int(number) for number in re.findall(r"\d+", group)] for group in groups)
    order = listed or np.arange(np.prod(shape)).reshape(shape).transpose(axes or range(len(shape)))
    devices = np.reshape(order, grid)
    return devices[..., 0] if "last_tile_dim_replicate" in sharding else devices


def own_shard(tensor: Tensor) -> Tensor:
    """Enter manual sharding, where each device sees its own shard. Uneven shards are padded with arbitrary values."""
    return native()._spmd_full_to_shard_shape(tensor)


# Both


def all_reduce(kind: str, tensor: Tensor, ring: Ring | None) -> Tensor:
    """Reduce across the ring, or if there is none, across SPMD's devices in manual sharding."""
    import torch_xla.core.xla_model as xm

    if ring is None:
        return native()._xla_spmd_all_reduce(kind, tensor, 1.0, [list(range(runtime().global_runtime_device_count()))])
    if ring == ALONE:
        return tensor
    return xm.all_reduce(kind, tensor, groups=list(map(list, ring.groups)), pin_layout=False)
