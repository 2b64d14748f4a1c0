"""``histogram.stats`` for DTensors, which FSDP2 and tensor parallelism make. No tensor is gathered.

Each rank measures its own shards. The ranks all-reduce the bounds, and then the counts, along each axis of a mesh.
Guaranteed: a rank whose own part fails, as for lack of memory, still takes part in each collective.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_wandb_xla.watch.histogram import BINS, CHUNK, Stats, Values, magnitude

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

#: The columns that follow a tensor's counts.
_SQUARES, _NONFINITE, _FAULTS = range(BINS, BINS + 3)


def too_costly(tensors: Sequence[Any]) -> list[int]:
    """Return the indices of those that are still sums over ranks, past the few that a small collective can add up."""
    partial = [i for i, one in enumerate(tensors) if one is not None and any(at.is_partial() for at in one.placements)]
    partial.sort(key=lambda i: tensors[i].numel())
    totals = itertools.accumulate(tensors[i].numel() for i in partial)
    return [i for i, total in zip(partial, totals, strict=True) if total > CHUNK]


def is_true_anywhere(flag: bool, meshes: Sequence["DeviceMesh"]) -> bool:
    """Return whether any rank that shares one of the meshes with this one has the flag set."""
    for mesh in dict.fromkeys(meshes):
        flag = any(_all_reduce(np.array([float(flag)]), dist.ReduceOp.MAX, [mesh]))
    return flag


def stats_of_all(tensors: Sequence[Tensor | None], meshes: Sequence["DeviceMesh"]) -> list[Stats | None]:
    """Measure each tensor that there is, across its mesh. Every rank has to call it."""
    shards = _own_shards(tensors)
    values: dict[int, Values] = {}
    faults = []
    # Minus the lowest value, and the highest, so that one maximum combines both.
    bounds, sums = np.full((len(tensors), 2), -math.inf), np.zeros((len(tensors), _FAULTS + 1))
    try:
        for i, shard in shards.items():
            values[i] = Values(shard)
            bounds[i] = -values[i].low, values[i].high
    except Exception as error:
        faults.append(error)
    ranges = (_all_reduce(bounds, dist.ReduceOp.MAX, meshes) * (-1, 1)).tolist()
    try:
        for i, one in values.items():
            counts, norm = one.count(*ranges[i])
            sums[i, :_FAULTS] = *counts, (norm / magnitude(*ranges[i])) ** 2, one.nonfinite
    except Exception as error:
        faults.append(error)
    sums[:, _FAULTS] = len(faults)
    sums = _all_reduce(sums, dist.ReduceOp.SUM, meshes)
    if sums[:, _FAULTS].any():
        raise faults[0] if faults else RuntimeError("another rank could not measure its shards")
    return [_as_stats(row, *ends) if row.any() else None for row, ends in zip(sums, ranges, strict=True)]


def _as_stats(sums: np.ndarray, low: float, high: float) -> Stats:
    norm = math.sqrt(sums[_SQUARES]) * magnitude(low, high)
    return Stats(sums[:BINS].astype(np.int64).tolist(), low, high, norm, int(sums[_NONFINITE]))


@torch.no_grad()
def _own_shards(tensors: Sequence[Any]) -> dict[int, Tensor]:
    """Return the shards that this rank counts. Of the ranks that have the same one, only the first does."""
    shards = {i: tensor.to_local() for i, tensor in enumerate(tensors) if tensor is not None}
    partial = collections.defaultdict(list)
    for i in shards:
        for axis, place in enumerate(tensors[i].placements):
            if place.is_partial():
                partial[tensors[i].device_mesh, axis, place.reduce_op, shards[i].dtype].append(i)
    for (mesh, axis, kind, _), indices in partial.items():
        flat = torch.cat([shards[i].reshape(-1) for i in indices])
        dist.all_reduce(flat, getattr(dist.ReduceOp, kind.replace("avg", "sum").upper()), mesh.get_group(axis))
        if kind == "avg":
            flat /= mesh.size(axis)
        shards.update(zip(indices, flat.split([shards[i].numel() for i in indices]), strict=True))
    return {i: shard for i, shard in shards.items() if _is_first_holder(tensors[i])}


def _is_first_holder(tensor: Any) -> bool:
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(at for place, at in places if place.is_replicate() or place.is_partial())


def _all_reduce(table: np.ndarray, kind: "dist.ReduceOp.RedOpType", meshes: Sequence["DeviceMesh"]) -> np.ndarray:
    """Reduce each row across its mesh.

    It is in float64, which holds counts exactly, and on the mesh's device, since shards may be on the CPU.
    """
    for mesh in dict.fromkeys(meshes):
        rows = [one == mesh for one in meshes]
        tensor = torch.from_numpy(table[rows]).to(mesh.device_type)
        for axis in range(mesh.ndim):
            if mesh.size(axis) > 1:
                dist.all_reduce(tensor, kind, mesh.get_group(axis))
        table[rows] = tensor.cpu().numpy()
    return table
