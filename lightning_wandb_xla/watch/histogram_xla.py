"""``histogram.stats`` for many XLA tensors, as one graph with one small result.

It is written for XLA's own builder and not in torch, for three reasons. It is traced once, not at every watched step.
Real loops bound its memory and its compile time. And it stays in float32 under ``XLA_USE_BF16``, which Lightning's
``bf16-true`` sets.

Under SPMD and FSDP each device works on its own shards, and no tensor is gathered. But no shard can be counted until
the bounds of the whole tensor are known, so the devices all-reduce the bounds, and then the counts. Every rank must
therefore run the graph. If no tensor is sharded, it holds no collective.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence

import torch
import torch_xla.core.xla_builder as xb
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla.core import xla_op_registry
from torch_xla.core.xla_builder import Op

from lightning_wandb_xla.watch import xla_shards
from lightning_wandb_xla.watch.histogram import BINS, Stats
from lightning_wandb_xla.watch.histogram_loops import Layout, constant, fold
from lightning_wandb_xla.watch.xla_shards import Ring, Shard

_SIDE = math.isqrt(BINS)
#: A TPU only emulates 64-bit integers, so a count is two 32-bit digits in this base. 32,768 devices can add theirs up.
_BASE = 1 << 16


def compute(tensors: Sequence[Tensor], shards: Sequence[Shard | None] = ()) -> Tensor:
    """Return the statistics as a pending tensor, with one row for each of these. None of them may be empty.

    ``shards`` says of each whether it is one of FSDP's parts.
    """
    layouts, sizes = [], []
    by_way: dict[Ring | bool, list[int]] = {}
    way: Ring | bool
    for i, (tensor, shard) in enumerate(itertools.zip_longest(tensors, shards)):
        layout = Layout(tuple(tensor.shape), str(tensor.dtype), xla_shards.sharding(tensor))
        size, way = tensor.numel(), bool(layout.sharding)
        if shard:
            layout = layout._replace(parts=(shard.ring.size, shard.length))
            size, way = shard.length * math.prod(tensor.shape[1:]), shard.ring
        layouts.append(layout)
        sizes.append(size)
        by_way.setdefault(way, []).append(i)
    parts, order = [], []
    own_order = xla_shards.own_order(tensors[0].device) if any(shards) else contextlib.nullcontext()
    with own_order:
        for way, indices in by_way.items():
            indices.sort(key=layouts.__getitem__)
            inputs, alike = [tensors[i] for i in indices], [layouts[i] for i in indices]
            if isinstance(way, Ring):
                parts.append(_in_ring(*inputs, layouts=alike, ring=way))
            else:
                measure = _sharded if way else _WHOLE
                parts.append(measure(*inputs, layouts=alike))
            order += indices
    return _LABEL(*parts, labels=[(i, *divmod(sizes[i], _BASE)) for i in order])


def decode(result: Tensor) -> list[Stats]:
    """Return each tensor's statistics, from a copy of ``compute``'s result on the host."""
    rows = result.numpy()
    rows = rows[rows[:, 0].argsort()]
    sizes = rows[:, 1].astype("int64") * _BASE + rows[:, 2]
    counts = rows[:, 3 : 3 + BINS].astype("int64") * _BASE + rows[:, 3 + BINS : -4]
    columns = (counts, rows[:, -4:].view("float32"), sizes - counts.sum(1))
    return [
        Stats(bins, -minus_low, high, scale * math.sqrt(squares), nonfinite)
        for bins, (minus_low, high, scale, squares), nonfinite in zip(*(c.tolist() for c in columns), strict=True)
    ]


def _sharded(*tensors: Tensor, layouts: list[Layout]) -> Tensor:
    """Do what ``_whole`` does in pieces, since the builder has no all-reduce."""
    devices = xr.global_runtime_device_count()
    mesh = xs.Mesh(list(range(devices)), (devices,))
    numbers = torch.arange(devices, dtype=torch.int32, device=tensors[0].device)
    device = xs.enable_manual_sharding(numbers, (0,), mesh=mesh).global_tensor
    shards = [xla_shards.own_shard(tensor) for tensor in tensors]
    bounds = xla_shards.all_reduce_in_spmd("max", _BOUNDS(device, *shards, layouts=layouts), devices)
    sums = (
        xla_shards.all_reduce_in_spmd("sum", one, devices) for one in _SUMS(bounds, device, *shards, layouts=layouts)
    )
    rows = _PACK(bounds, *sums)
    return xs.disable_manual_sharding(rows, (None, None), rows.shape, mesh=mesh).global_tensor


def _in_ring(*tensors: Tensor, layouts: list[Layout], ring: Ring) -> Tensor:
    """Do the same for FSDP's parts. The rank is data, so that all ranks have one graph."""
    device = torch.tensor([ring.rank], dtype=torch.int32, device="cpu").to(tensors[0].device)
    bounds = xla_shards.all_reduce_in_ring("max", _BOUNDS(device, *tensors, layouts=layouts), ring)
    sums = [xla_shards.all_reduce_in_ring("sum", one, ring) for one in _SUMS(bounds, device, *tensors, layouts=layouts)]
    return _PACK(bounds, *sums)


def _whole(*tensors: Op, layouts: list[Layout]) -> Op:
    device = constant(tensors[0], 0, "s32")
    bounds = _bounds(device, *tensors, layouts=layouts)
    return _pack(bounds, *fold(_count, _empty_sums(bounds), device, tensors, layouts))


def _bounds(device: Op, *tensors: Op, layouts: list[Layout]) -> Op:
    """Minus the lowest finite value, and the highest, so that one maximum combines both."""
    return fold(_widen, [constant(device, -math.inf).broadcast([len(tensors), 2])], device, tensors, layouts)[0]


def _sums(bounds: Op, device: Op, *tensors: Op, layouts: list[Layout]) -> Op:
    return Op.tuple(fold(_count, _empty_sums(bounds), device, tensors, layouts)[:2])


def _empty_sums(bounds: Op) -> list[Op]:
    """The tables that ``_count`` takes: both digits of the counts, the sum of the scaled squares, and the bounds."""
    rows = bounds.shape().sizes[0]
    return [constant(bounds, 0, "s32").broadcast([rows, 2 * BINS]), constant(bounds, 0).broadcast([rows, 1]), bounds]


def _pack(bounds: Op, counts: Op, squares: Op, *_: Op) -> Op:
    scales = _scale(bounds.slice_in_dim(0, 1, 1), bounds.slice_in_dim(1, 2, 1))
    return Op.concat_in_dim([counts, *(floats.bitcast("s32") for floats in (bounds, scales, squares))], 1)


def _label(*parts: Op, labels: list[tuple[int, int, int]]) -> Op:
    """Begin each row with its tensor's place in the caller's order, and the two digits of its size."""
    table = Op.constant(parts[0].builder(), torch.tensor(labels, dtype=torch.int32))
    return Op.concat_in_dim([table, Op.concat_in_dim(parts, 0)], 1)


def _is_finite(x: Op) -> Op:
    return (x > constant(x, -math.inf)) & (x < constant(x, math.inf))


def _or_else(keep: Op, x: Op, value: float) -> Op:
    return keep.select(x, constant(x, value).broadcast(x.shape().sizes))


def _scale(minus_low: Op, high: Op) -> Op:
    """Brings values to about 1, so that neither their range nor squares overflow. XLA may divide by a reciprocal."""
    return minus_low.max(high).max(constant(high, 1e-30)).min(constant(high, 1e30))


def _widen(x: Op, mask: Op, bounds: Op) -> list[Op]:
    keep = mask & _is_finite(x)
    found = [_or_else(keep, side, -math.inf).reduce_all(constant(x, -math.inf), Op.max) for side in (-x, x)]
    return [bounds.max(Op.concat_in_dim([one.reshape([1]) for one in found], 0))]


def _count(x: Op, mask: Op, counts: Op, squares: Op, bounds: Op) -> list[Op]:
    shape, keep = x.shape().sizes, mask & _is_finite(x)
    minus_low, high = (bounds.slice_in_dim(i, i + 1, 0).reshape([]) for i in (0, 1))
    scale = _scale(minus_low, high)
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


_WHOLE, _BOUNDS, _SUMS, _PACK, _LABEL = (
    xla_op_registry.register(f"watch{build.__name__}", build) for build in (_whole, _bounds, _sums, _pack, _label)
)
