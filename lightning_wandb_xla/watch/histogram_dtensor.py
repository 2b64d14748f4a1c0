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
    from torch.distributed.tensor import DTensor

#: The columns that follow a tensor's counts.
_SQUARES, _NONFINITE, _PRESENT, _FAULTS = range(BINS, BINS + 4)


def too_costly(tensors: Sequence[Any]) -> list[int]:
    """Return the indices of those that are still sums over ranks, past the few that a small collective can add up."""
    partial = [i for i, one in enumerate(tensors) if one is not None and any(at.is_partial() for at in one.placements)]
    partial.sort(key=lambda i: tensors[i].numel())
    totals = itertools.accumulate(tensors[i].numel() for i in partial)
    return [i for i, total in zip(partial, totals, strict=True) if total > CHUNK]


def is_true_anywhere(flag: bool, parameters: Sequence["DTensor"]) -> bool:
    """Return whether any rank that shares a mesh with this one has the flag set."""
    for mesh in dict.fromkeys(parameter.device_mesh for parameter in parameters):
        flag = bool(_all_reduce(np.array([float(flag)]), dist.ReduceOp.MAX, mesh)[0])
    return flag


def stats_of_all(parameters: Sequence["DTensor"], tensors: Sequence[Tensor | None]) -> list[Stats | None]:
    """Measure a tensor for each parameter: itself, its gradient or None. Every rank has to call it."""
    by_mesh = collections.defaultdict(list)
    for i, parameter in enumerate(parameters):
        by_mesh[parameter.device_mesh].append(i)
    found: dict[int, Stats | None] = {}
    faults: list[Exception] = []
    for mesh, indices in by_mesh.items():
        found.update(zip(indices, _on_mesh(mesh, [tensors[i] for i in indices], faults), strict=True))
    if faults:
        raise faults[0]
    return [found[i] for i in range(len(parameters))]


def _on_mesh(mesh: "DeviceMesh", tensors: list[Tensor | None], faults: list[Exception]) -> list[Stats | None]:
    shards = _own_shards(mesh, tensors)
    values: dict[int, Values] = {}
    # Minus the lowest value, and the highest, so that one maximum combines both.
    bounds, sums = np.full((len(tensors), 2), -math.inf), np.zeros((len(tensors), _FAULTS + 1))
    try:
        values = {i: Values(shard) for i, shard in shards.items()}
        for i, one in values.items():
            bounds[i] = -one.low, one.high
    except Exception as error:
        faults.append(error)
    bounds = _all_reduce(bounds, dist.ReduceOp.MAX, mesh)
    ranges = [(-minus_low, high) for minus_low, high in bounds.tolist()]
    try:
        for i, one in values.items():
            counts, norm = one.count(*ranges[i])
            sums[i, :_FAULTS] = *counts, (norm / magnitude(*ranges[i])) ** 2, one.nonfinite, 1
    except Exception as error:
        faults.append(error)
    sums[:, _FAULTS] = len(faults)
    sums = _all_reduce(sums, dist.ReduceOp.SUM, mesh)
    if sums[:, _FAULTS].any():
        faults.append(RuntimeError("another rank could not measure its shards"))
    return [_as_stats(row, *ends) if row[_PRESENT] else None for row, ends in zip(sums, ranges, strict=True)]


def _as_stats(sums: np.ndarray, low: float, high: float) -> Stats:
    norm = math.sqrt(sums[_SQUARES]) * magnitude(low, high)
    return Stats(sums[:BINS].astype(np.int64).tolist(), low, high, norm, int(sums[_NONFINITE]))


@torch.no_grad()
def _own_shards(mesh: "DeviceMesh", tensors: list[Any]) -> dict[int, Tensor]:
    """Return the shards that this rank counts. Of the ranks that have the same one, only the first does."""
    shards = {i: tensor.to_local() for i, tensor in enumerate(tensors) if tensor is not None}
    for axis in range(mesh.ndim):
        partial = collections.defaultdict(list)
        for i in shards:
            place = tensors[i].placements[axis]
            if place.is_partial():
                partial[place.reduce_op, shards[i].dtype].append(i)
        for (kind, _), indices in partial.items():
            flat = torch.cat([shards[i].reshape(-1) for i in indices])
            dist.all_reduce(flat, getattr(dist.ReduceOp, kind.replace("avg", "sum").upper()), mesh.get_group(axis))
            flat = flat / mesh.size(axis) if kind == "avg" else flat
            shards.update(zip(indices, flat.split([shards[i].numel() for i in indices]), strict=True))
    return {i: shard for i, shard in shards.items() if _is_first_holder(mesh, tensors[i])}


def _is_first_holder(mesh: Any, tensor: "DTensor") -> bool:
    places = zip(tensor.placements, mesh.get_coordinate(), strict=True)
    return not any(at for place, at in places if place.is_replicate() or place.is_partial())


def _all_reduce(table: np.ndarray, kind: "dist.ReduceOp.RedOpType", mesh: "DeviceMesh") -> np.ndarray:
    """It is in float64, which holds counts exactly, and on the mesh's device, since shards may be on the CPU."""
    tensor = torch.from_numpy(table).to(mesh.device_type)
    for axis in range(mesh.ndim):
        if mesh.size(axis) > 1:
            dist.all_reduce(tensor, kind, mesh.get_group(axis))
    return tensor.cpu().numpy()
