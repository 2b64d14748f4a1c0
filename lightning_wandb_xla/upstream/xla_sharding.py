"""Private names of torch-xla's SPMD mode. The public ones need a tensor's mesh, which a tensor does not remember."""

import re

import numpy as np
from torch import Tensor

from lightning_wandb_xla.upstream.xla import native

_TILED = re.compile(r"devices=\[([\d,]+)\](?:([\d,]+)|<=\[([\d,]+)\](?:T\(([\d,]+)\))?)")


def sharding(tensor: Tensor) -> str:
    """XLA's text for how a tensor is split. It is empty if every device holds all of it."""
    text = native()._get_xla_sharding_spec(tensor)
    return text if "devices=" in text else ""


def holders(sharding: str) -> np.ndarray:
    """One device for each shard, with an axis for each of the tensor's.

    XLA lists the devices, or abbreviates a transposed range. Devices with the same shard lie along an added last axis.

    >>> holders("{devices=[2,2]3,2,1,0}").tolist()
    [[3, 2], [1, 0]]
    >>> holders("{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}").tolist()
    [[0], [1]]
    """
    (groups,) = _TILED.findall(sharding)
    grid, listed, shape, axes = ([int(number) for number in re.findall(r"\d+", group)] for group in groups)
    order = listed or np.arange(np.prod(shape)).reshape(shape).transpose(axes or range(len(shape)))
    devices = np.reshape(order, grid)
    return devices[..., 0] if "last_tile_dim_replicate" in sharding else devices


def own_shard(tensor: Tensor) -> Tensor:
    """Enter manual sharding, where each device sees its own shard. Uneven shards are padded with arbitrary values."""
    return native()._spmd_full_to_shard_shape(tensor)


def all_reduce(kind: str, tensor: Tensor, devices: int) -> Tensor:
    """Reduce across the devices, in manual sharding."""
    return native()._xla_spmd_all_reduce(kind, tensor, 1.0, [list(range(devices))])
