"""Loops in XLA's builder over many tensors, with code for each distinct shape and not for each tensor.

XLA compiles each operation of a graph anew, even if it has just compiled the same one for another tensor. So tensors
that are alike share one loop, which copies one block of one of them at a time.
"""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch_xla.core.xla_builder as xb
from torch_xla.core.xla_builder import Op

from lightning_wandb_xla.watch import xla_shards

#: The most values in a block. It bounds the scratch memory, and a TPU needs about this many to hide a loop's turn.
CHUNK = 1 << 21
#: An axis of this length needs 64-bit indices, which a TPU only emulates.
LONG_AXIS = 1 << 31

Update = Callable[..., list[Op]]


class Layout(NamedTuple):
    """What tensors must have in common to share a loop."""

    shape: tuple[int, ...]
    dtype: str
    sharding: str
    #: Under FSDP: how many ranks have such a part, and how long the parts are together along their first axis.
    parts: tuple[int, int] = (0, 0)


def constant(like: Op, value: float, dtype: str = "f32") -> Op:
    """Return a scalar in the graph of ``like``.

    A float goes by way of its bits, since ``XLA_USE_BF16`` would round it.
    """
    if dtype != "f32":
        return Op.scalar(like.builder(), value, dtype)
    return constant(like, struct.unpack("i", struct.pack("f", value))[0], "s32").bitcast(dtype)


def element(vector: Op, index: int) -> Op:
    return vector.slice_in_dim(index, index + 1, 0).reshape([])


def _row(table: Op, index: Op) -> Op:
    """An index past the end gives the last row."""
    width = table.shape().sizes[1]
    return table.dynamic_slice([index, constant(index, 0, "s32")], [1, width]).reshape([width])


def fold(update: Update, tables: list[Op], device: Op, tensors: Sequence[Op], layouts: Sequence[Layout]) -> list[Op]:
    """Run ``rows = update(values, mask, *rows)`` over the blocks of each tensor, with that tensor's row of each table.

    Equal layouts must be adjacent to share a loop, and ``device`` is this device's number among those with a shard.
    The values are in float32. Over all blocks and devices, the mask is true once for each finite value.
    """
    first = 0
    for layout, alike in itertools.groupby(layouts):
        count = len(list(alike))
        # Each loop takes the tables from the one before, so no two of them hold a copy at once.
        tables = _fold_alike(update, tables, first, tensors[first : first + count], _extents(layout, device))
        first += count
    return tables


def _fold_alike(update: Update, tables: list[Op], first: int, tensors: Sequence[Op], extents: Op) -> list[Op]:
    def body(index: Op, tables: list[Op], tree: Op, extents: Op) -> list[Op]:
        place, zero = index + constant(index, first, "s32"), constant(index, 0, "s32")
        rows = [_row(table, place) for table in tables]
        bits = [(index & constant(index, 1 << bit, "s32")) > zero for bit in range((len(tensors) - 1).bit_length())]
        rows = _fold_blocks(update, rows, tensors[0].shape().sizes, tree, extents, *bits)
        return [
            table.dynamic_update_slice(row.broadcast([1]), [place, zero])
            for table, row in zip(tables, rows, strict=True)
        ]

    return _repeat(len(tensors), body, tables, _tree(tensors), extents)


def _tree(tensors: Sequence[Op]) -> Op:
    """Arrange the tensors in nested pairs. The lowest bit of a tensor's index says which half holds it, and so on."""
    return tensors[0] if len(tensors) == 1 else Op.tuple([_tree(tensors[0::2]), _tree(tensors[1::2])])


def _pick(tree: Op, *rest: Op, block: list[int]) -> Op:
    """One block of one tensor. ``rest`` is where the block begins along each axis, and then the index's bits.

    A conditional copies its result, so that must never be more than a block.
    """
    begins, bits = rest[: len(block)], rest[len(block) :]
    if not tree.shape().is_tuple():
        return tree if list(tree.shape().sizes) == block else tree.dynamic_slice(begins, block)
    even, odd = (Op.tuple([tree.get_tuple_element(half), *begins, *bits[1:]]) for half in (0, 1))
    pick = functools.partial(_pick, block=block)
    return bits[0].conditional(odd, even, pick, pick)


def _fold_blocks(update: Update, rows: list[Op], shape: Sequence[int], tree: Op, extents: Op, *bits: Op) -> list[Op]:
    """Run ``update`` over one tensor's blocks. They keep its axes, since to flatten it would copy it on a TPU."""
    dtype = extents.shape().dtype
    block: list[int] = []
    for size in reversed(shape):
        pieces = math.ceil(size / (CHUNK // math.prod(block)))
        block.insert(0, math.ceil(size / pieces))
    grid = [math.ceil(size / step) for size, step in zip(shape, block, strict=True)]

    def body(index: Op, rows: list[Op], tree: Op, extents: Op, *bits: Op) -> list[Op]:
        number = functools.partial(constant, index, dtype=dtype)
        begins, mask = [], constant(index, True, "pred").broadcast(block)
        for axis, (size, step) in enumerate(zip(shape, block, strict=True)):
            start = index.cast(dtype) / number(math.prod(grid[axis + 1 :])) % number(grid[axis]) * number(step)
            begins.append(start.min(number(size - step)))  # The last block overlaps the one before it.
            position = Op.iota(index.builder(), xb.mkshape(dtype, block), axis) + begins[-1]
            mask &= (position >= start) & (position < element(extents, axis))
        values = _pick(tree, *begins, *bits, block=block).cast("f32")
        infinity = constant(index, math.inf)
        return update(values, mask & (values > -infinity) & (values < infinity), *rows)

    return _repeat(math.prod(grid), body, rows, tree, extents, *bits)


def _extents(layout: Layout, device: Op) -> Op:
    """How far this device's values reach along each axis: short of the padding, and nowhere in a repeated shard."""
    dtype = torch.int32 if max(layout.shape, default=0) < LONG_AXIS else torch.int64
    count, length = layout.parts
    if count:
        table = np.tile(layout.shape, (count, 1))
        table[:, 0] = (length - layout.shape[0] * np.arange(count)).clip(0, layout.shape[0])
    elif layout.sharding:
        holders = xla_shards.holders(layout.sharding)
        steps = -(-np.array(layout.shape) // holders.shape)
        table = np.zeros((holders.max() + 2, holders.ndim), np.int64)  # Devices past the end read the last row.
        for place, holder in np.ndenumerate(holders):
            table[holder] = layout.shape - steps * place
    else:
        table = np.array([layout.shape])
    return _row(Op.constant(device.builder(), torch.tensor(table, dtype=dtype)), device.reshape([]))


def _repeat(times: int, body: Update, state: list[Op], *fixed: Op) -> list[Op]:
    """Run ``state = body(index, state, *fixed)`` for each index below ``times``."""
    zero, size = constant(state[0], 0, "s32"), len(state)
    if times == 1:
        return body(zero, state, *fixed)

    def step(index: Op, *rest: Op) -> list[Op]:
        return [index + constant(index, 1, "s32"), *body(index, list(rest[:size]), *rest[size:]), *rest[size:]]

    loop = Op.mkwhile([zero, *state, *fixed], lambda index, *_: index < constant(index, times, "s32"), step)
    return [loop.get_tuple_element(1 + i) for i in range(size)]
