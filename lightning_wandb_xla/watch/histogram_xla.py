"""``histogram.stats`` for many XLA tensors, as one graph with one small result.

It is written for XLA's own builder and not in torch, for three reasons. It is traced once, not at every watched step.
Real loops bound its memory and its compile time. And it stays in float32 under ``XLA_USE_BF16``, which Lightning's
``bf16-true`` sets.

Under SPMD and FSDP each device works on its own shards, and no tensor is gathered. But no shard can be counted until
the bounds of the whole tensor are known, so the devices all-reduce the bounds, and then the counts. Every rank must
therefore run the graph. If no tensor is sharded, it holds no collective.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch_xla.core.xla_builder as xb
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op

from lightning_wandb_xla.util import nested
from lightning_wandb_xla.util.log import log
from lightning_wandb_xla.watch import xla_shards
from lightning_wandb_xla.watch.histogram import BINS, Stats
from lightning_wandb_xla.watch.histogram_loops import Layout, constant, element, fold
from lightning_wandb_xla.watch.xla_shards import Ring, Shard
from lightning_wandb_xla.xla import api, collectives

_SIDE = math.isqrt(BINS)
#: A TPU only emulates 64-bit integers, so a count is two 32-bit digits in this base. 32,768 devices can add theirs up.
_BASE = 1 << 16
#: Values are divided by their largest magnitude, so that neither their range nor their squares overflow. That stays
#: within these limits, since XLA may divide by a reciprocal.
_LEAST_SCALE, _MOST_SCALE = 1e-30, 1e30
#: Begins a row of the result: its tensor's place in the caller's order, and the two digits of its size.
Label = Sequence[int]


def compute(tensors: Sequence[Tensor], shards: Sequence[Shard | None] = ()) -> Tensor:
    """Return the statistics as a pending tensor, with one row for each of these. None of them may be empty.

    ``shards`` says of each whether it is one of FSDP's parts. For those it starts graphs, and the norms are NaN if a
    rank could not run its own.
    """
    by_ring = collections.defaultdict(list)
    for i, (tensor, shard) in enumerate(itertools.zip_longest(tensors, shards)):
        layout = Layout(tuple(tensor.shape), str(tensor.dtype), xla_shards.sharding(tensor))
        size = tensor.numel()
        ring = None if layout.sharding else xla_shards.ALONE
        if shard:
            layout = layout._replace(parts=(shard.ring.size, shard.length))
            size, ring = shard.length * math.prod(tensor.shape[1:]), shard.ring
        by_ring[ring].append((layout, (i, *divmod(size, _BASE)), tensor))
    return torch.cat([_measure(ring, *zip(*sorted(members), strict=True)) for ring, members in by_ring.items()])


def decode(result: Tensor) -> list[Stats]:
    """Return each tensor's statistics, from a copy of ``compute``'s result on the host."""
    rows = result.numpy()
    rows = rows[rows[:, 0].argsort()]
    digits = rows.astype("int64")
    counts = digits[:, 3 : 3 + BINS] * _BASE + digits[:, 3 + BINS : -3]
    nonfinite = digits[:, 1] * _BASE + digits[:, 2] - counts.sum(1)
    minus_low, high, squares = rows[:, -3:].view("float32").astype(float).T
    norms = np.sqrt(squares) * np.maximum(minus_low, high).clip(_LEAST_SCALE, _MOST_SCALE)
    return list(map(Stats, *(column.tolist() for column in (counts, -minus_low, high, norms, nonfinite))))


def _measure(
    ring: Ring | None, layouts: Sequence[Layout], labels: Sequence[Label], tensors: Sequence[Tensor]
) -> Tensor:
    """Measure tensors that one ring holds, or if there is none, that SPMD has sharded.

    The graph is built in pieces, since the builder has no all-reduce.
    """
    if ring == xla_shards.ALONE:  # A transfer could raise the device's error, which would pass for our fault here.
        device = torch.zeros(1, dtype=torch.int32, device=tensors[0].device)
    elif ring:  # The rank is data, so that all ranks have one graph.
        device = torch.tensor([ring.rank], dtype=torch.int32, device="cpu").to(tensors[0].device)
        return _PACK(*_measure_parts(ring, device, tensors, layouts), labels=labels)
    else:
        devices = xr.global_runtime_device_count()
        mesh = xs.Mesh(list(range(devices)), (devices,))
        numbers = torch.arange(devices, dtype=torch.int32, device=tensors[0].device)
        device = xs.enable_manual_sharding(numbers, (0,), mesh=mesh).global_tensor
        tensors = list(map(xla_shards.own_shard, tensors))
    bounds = xla_shards.all_reduce("max", _BOUNDS(device, *tensors, layouts=layouts), ring)
    sums = [xla_shards.all_reduce("sum", one, ring) for one in _SUMS(bounds, device, *tensors, layouts=layouts)]
    rows = _PACK(bounds, *sums, labels=labels)
    if ring:
        return rows
    return xs.disable_manual_sharding(rows, (None, None), rows.shape, mesh=mesh).global_tensor


def _measure_parts(ring: Ring, device: Tensor, tensors: Sequence[Tensor], layouts: Sequence[Layout]) -> list[Tensor]:
    """Return the bounds and the sums. The collectives have tiny graphs of their own, which every rank can run.

    A rank that has no memory for its own work gives them blanks, since the others would wait for ever.
    """
    tables: list[Tensor] = []
    has_failed = False
    for kind, operation in (("max", _BOUNDS), ("sum", _SUMS)):
        try:
            own: list[Any] = nested.leaves(operation(*tables, device, *tensors, layouts=layouts))
            api.compute(own)
            api.wait_for_dispatch(device.device)
        except Exception:
            log.debug("Could not measure this rank's shards", exc_info=True)
            has_failed = True
        if has_failed:
            bounds, *sums = _BLANKS(device, count=len(tensors))
            own = sums if tables else [bounds]
            api.compute(own)  # so that the collectives' graph is the same on every rank
        with collectives.own_order(device.device):
            tables += [xla_shards.all_reduce(kind, table, ring) for table in own]
        api.compute(filter(api.is_pending, tables))
    return tables


def _bounds(device: Op, *tensors: Op, layouts: Sequence[Layout]) -> Op:
    """Minus the lowest finite value, and the highest, so that one maximum combines both."""
    return fold(_widen, [constant(device, -math.inf).broadcast([len(tensors), 2])], device, tensors, layouts)[0]


def _sums(bounds: Op, device: Op, *tensors: Op, layouts: Sequence[Layout]) -> Op:
    """Both digits of the counts, and the sum of the scaled squares."""
    counts = constant(device, 0, "s32").broadcast([len(tensors), 2 * BINS])
    squares = constant(device, 0).broadcast([len(tensors), 1])
    return Op.tuple(fold(_count, [counts, squares, bounds], device, tensors, layouts)[:2])


def _blanks(like: Op, count: int) -> Op:
    """Tables with the shapes and types of the bounds, the counts and the squares."""
    nan, zero = constant(like, math.nan), constant(like, 0, "s32")
    return Op.tuple([nan.broadcast([count, 2]), zero.broadcast([count, 2 * BINS]), nan.broadcast([count, 1])])


def _pack(bounds: Op, counts: Op, squares: Op, labels: Sequence[Label]) -> Op:
    table = Op.constant(bounds.builder(), torch.tensor(labels, dtype=torch.int32))
    return Op.concat_in_dim([table, counts, bounds.bitcast("s32"), squares.bitcast("s32")], 1)


def _or_else(keep: Op, x: Op, value: float) -> Op:
    return keep.select(x, constant(x, value).broadcast(x.shape().sizes))


def _widen(x: Op, keep: Op, bounds: Op) -> list[Op]:
    found = [_or_else(keep, side, -math.inf).reduce_all(constant(x, -math.inf), Op.max) for side in (-x, x)]
    return [bounds.max(Op.concat_in_dim([one.reshape([1]) for one in found], 0))]


def _count(x: Op, keep: Op, counts: Op, squares: Op, bounds: Op) -> list[Op]:
    shape = x.shape().sizes
    minus_low, high = element(bounds, 0), element(bounds, 1)
    scale = minus_low.max(high).clamp(constant(x, _LEAST_SCALE), constant(x, _MOST_SCALE))
    x, offset = _or_else(keep, x, 0) / scale, minus_low / scale
    width = (high / scale + offset).max(constant(x, 1e-30)) / constant(x, BINS)
    last_bin, no_bin = (width * constant(x, BINS + half) for half in (-0.5, 0.5))
    # The division comes last, since XLA repeats whatever follows it for each entry of the matrices below.
    position = keep.select((x + offset).clamp(constant(x, 0), last_bin), no_bin.broadcast(shape)) / width
    size = math.prod(shape)
    index = position.cast("s32").reshape([size])
    # Bin 8r + c is entry (r, c) of a product of two one-hot matrices. A TPU would run a scatter one value at a time.
    side, base = constant(x, _SIDE, "s32"), constant(x, _BASE, "s32")
    rows, columns = (
        digit.broadcast_in_dim(matrix, [1 - axis]) == Op.iota(x.builder(), xb.mkshape("s32", matrix), axis)
        for digit, matrix, axis in ((index / side, [_SIDE, size], 0), (index % side, [size, _SIDE], 1))
    )
    added = (rows.cast("f32") @ columns.cast("f32")).cast("s32").reshape([BINS])
    units = counts.slice_in_dim(BINS, 2 * BINS, 0) + added
    counts = Op.concat_in_dim([counts.slice_in_dim(0, BINS, 0) + units / base, units % base], 0)
    return [counts, squares + (x * x).reduce_all(constant(x, 0), Op.__add__), bounds]


_BOUNDS, _SUMS, _BLANKS, _PACK = (
    xla_op_registry.register(f"watch{build.__name__}", build) for build in (_bounds, _sums, _blanks, _pack)
)
