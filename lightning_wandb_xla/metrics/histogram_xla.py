"""``histogram.stats`` for many XLA tensors, as one operation with one small result.

It is written for XLA's own builder and not in torch, for three reasons. It is traced once, not at every watched step. A
real loop bounds its memory, however large a tensor is. And it stays in float32 under ``XLA_USE_BF16``, which
Lightning's ``bf16-true`` sets.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla.core.xla_builder as xb
from torch import Tensor
from torch_xla.core import xla_op_registry

from lightning_wandb_xla.metrics.histogram import BINS, Stats

CHUNK = 1 << 16
_SIDE = math.isqrt(BINS)

Op = Any


def compute(tensors: Sequence[Tensor]) -> Tensor:
    """Pending, with one row a tensor. None of them may be empty."""
    return _operation(*tensors)


def decode(result: Tensor) -> list[Stats]:
    numbers = result[:, BINS:-1].contiguous().view(torch.float32).tolist()
    return [
        Stats(row[:BINS], low, high, scale * math.sqrt(squares), row[-1])
        for row, (low, high, scale, squares) in zip(result.tolist(), numbers, strict=True)
    ]


def _build(*tensors: Op) -> Op:
    return xb.Op.concat_in_dim([_stats(tensor).reshape([1, BINS + 5]) for tensor in tensors], 0)


def _constant(like: Op, value: float, dtype: str = "f32") -> Op:
    """A float goes by way of its bits, since ``XLA_USE_BF16`` would round it."""
    if dtype == "s32":
        return xb.Op.scalar(like.builder(), value, dtype)
    return _constant(like, struct.unpack("i", struct.pack("f", value))[0], "s32").bitcast(dtype)


def _is_finite(x: Op) -> Op:
    return (x > _constant(x, -math.inf)) & (x < _constant(x, math.inf))


def _or_else(keep: Op, x: Op, value: float) -> Op:
    return keep.select(x, _constant(x, value).broadcast(x.shape().sizes))


def _fold(flat: Op, state: list[Op], update: Callable[..., list[Op]]) -> list[Op]:
    """``state = update(values, mask, *state)`` over the chunks, in float32. The mask marks the finite values."""
    (size,) = flat.shape().sizes
    if size <= CHUNK:
        x = flat.cast("f32")
        return update(x, _is_finite(x), *state)

    def body(start: Op, flat: Op, *state: Op) -> list[Op]:
        begin = start.min(_constant(start, size - CHUNK, "s32"))  # the last chunk overlaps the one before
        x = flat.dynamic_slice([begin], [CHUNK]).cast("f32")
        fresh = xb.Op.iota(x.builder(), xb.mkshape("s32", [CHUNK]), 0) + begin >= start
        return [start + _constant(start, CHUNK, "s32"), flat, *update(x, _is_finite(x) & fresh, *state)]

    loop = xb.Op.mkwhile(
        [_constant(flat, 0, "s32"), flat, *state], lambda start, *_: start < _constant(start, size, "s32"), body
    )
    return [loop.get_tuple_element(2 + i) for i in range(len(state))]


def _bounds(x: Op, keep: Op, low: Op, high: Op) -> list[Op]:
    return [
        _or_else(keep, x, math.inf).reduce_all(low, xb.Op.min),
        _or_else(keep, x, -math.inf).reduce_all(high, xb.Op.max),
    ]


def _count(x: Op, keep: Op, counts: Op, squares: Op, low: Op, high: Op, scale: Op) -> list[Op]:
    (size,) = x.shape().sizes
    x, start, width = _or_else(keep, x, 0) / scale, low / scale, high / scale - low / scale
    position = (x - start) / width.max(_constant(x, 1e-30)) * _constant(x, BINS)
    index = _or_else(keep, position.clamp(_constant(x, 0), _constant(x, BINS - 1)), BINS).cast("s32")
    # Bin 8r + c is entry (r, c) of a product of two one-hot matrices. A TPU would run a scatter one value at a time.
    side = _constant(x, _SIDE, "s32")
    rows, columns = (
        (digit.broadcast_in_dim(shape, [1 - axis]) == xb.Op.iota(x.builder(), xb.mkshape("s32", shape), axis)).cast(
            "f32"
        )
        for digit, shape, axis in ((index / side, [_SIDE, size], 0), (index % side, [size, _SIDE], 1))
    )
    counts += (rows @ columns).cast("s32").reshape([BINS])
    return [counts, squares + (x * x).reduce_all(_constant(x, 0), xb.Op.__add__), low, high, scale]


def _stats(tensor: Op) -> Op:
    size = math.prod(tensor.shape().sizes)
    flat = tensor.reshape([size])
    low, high = _fold(flat, [_constant(flat, math.inf), _constant(flat, -math.inf)], _bounds)
    # Scaled to about 1, so that neither the range nor the squares overflow. XLA may divide by way of a reciprocal.
    scale = (-low).max(high).clamp(_constant(flat, 1e-30), _constant(flat, 1e30))
    zero = _constant(flat, 0, "s32")
    counts, squares, *_ = _fold(flat, [zero.broadcast([BINS]), _constant(flat, 0), low, high, scale], _count)
    nonfinite = _constant(flat, size, "s32") - counts.reduce_all(zero, xb.Op.__add__)
    numbers = [number.bitcast("s32").reshape([1]) for number in (low, high, scale, squares)]
    return xb.Op.concat_in_dim([counts, *numbers, nonfinite.reshape([1])], 0)


_operation = xla_op_registry.register("watch_stats", _build)
