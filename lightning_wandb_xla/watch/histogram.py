"""A tensor's histogram, norm and count of non-finite values, computed where the tensor is."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BINS = 64
#: Elements a pass. It bounds the memory.
CHUNK = 1 << 22
#: Up to this many elements, calling an operation costs more than running it.
_SMALL = 1 << 14
#: These fit in float32, in which stacked tensors are measured.
_STACKED = (torch.float32, torch.bfloat16, torch.float16)
#: Each edge is a weighted mean of the two bounds, since their difference may overflow.
_EDGES = np.linspace((1, 0), (0, 1), BINS + 1)


class Stats(NamedTuple):
    """One tensor's statistics. All but ``nonfinite`` describe its finite values."""

    counts: list[int]
    low: float
    high: float
    norm: float
    nonfinite: int

    def divided_by(self, scale: float) -> "Stats":
        return self._replace(low=self.low / scale, high=self.high / scale, norm=self.norm / scale)

    def as_row(self, kind: str, name: str) -> dict[str, object]:
        """Return them in the form that ``wandb.watch`` stores."""
        row: dict[str, object] = {f"{kind}_nonfinite/{name}": self.nonfinite}
        if any(self.counts):
            if self.low == self.high:
                margin = max(0.5, math.ulp(self.low))
                values, bins = [sum(self.counts)], [self.low - margin, self.high + margin]
            else:
                values, bins = self.counts, _EDGES.dot((self.low, self.high)).tolist()
            row[f"{kind}/{name}"] = {"_type": "histogram", "values": values, "bins": bins}
            row[f"{kind}_norm/{name}"] = self.norm
        return row


def stats(tensor: Tensor) -> Stats:
    """Measure a tensor that is not on an XLA device."""
    stored = tensor if tensor.layout == torch.strided else tensor.detach().to_sparse_coo().coalesce().values()
    values, zeros = Values(stored), tensor.numel() - stored.numel()
    low, high = values.low, values.high
    if zeros:
        low, high = min(low, 0.0), max(high, 0.0)
    counts, norm = values.count(low, high)
    if zeros:
        counts += zeros * Values(stored.new_zeros(1)).count(low, high)[0]
    return Stats(counts.tolist(), low, high, norm, values.nonfinite)


class Values:
    """A dense tensor, or one shard of it, after a first pass that has found the bounds of its finite values."""

    def __init__(self, tensor: Tensor) -> None:
        self._chunks = tensor.detach().reshape(-1).split(CHUNK)
        self.low, self.high, self.nonfinite = math.inf, -math.inf, tensor.numel()
        for chunk in self._chunks:
            bounds = _bounds(chunk)
            if not all(map(math.isfinite, bounds)):  # rare, and the only case that needs a mask
                chunk = chunk[chunk.isfinite()]
                bounds = _bounds(chunk)
            self.low, self.high = min(self.low, bounds[0]), max(self.high, bounds[1])
            self.nonfinite -= chunk.numel()

    def count(self, low: float, high: float) -> tuple[np.ndarray, float]:
        """Return the finite values' counts in the bins between these bounds, which hold them all, and their norm."""
        counts, norm = np.zeros(BINS, np.int64), 0.0
        scale = 1.0 if _is_moderate(low, high) else magnitude(low, high)
        if self.low > self.high:  # no value is finite
            return counts, norm
        for chunk in self._chunks:
            if self.nonfinite:
                chunk = chunk[chunk.isfinite()]
            if scale != 1:
                chunk = chunk.double() / scale
            elif chunk.dtype != torch.float64:
                chunk = chunk.float()
            index = _bin(chunk, low / scale, (high / scale - low / scale) / BINS)
            counts += index.bincount(minlength=BINS).cpu().numpy()
            # On a CPU, vector_norm is off by several percent for a chunk of like values.
            norm = math.hypot(norm, math.sqrt(chunk.square().sum().item()) * scale)
        return counts, norm


def magnitude(low: float, high: float) -> float:
    """Return the power of two that brings values between these bounds to about 1."""
    return 2.0 ** (math.frexp(max(-low, high))[1] - 1)


def stats_of_all(tensors: Sequence[Tensor]) -> list[Stats]:
    """``stats`` of each, but quicker: small tensors that are alike are measured together."""
    alike = collections.defaultdict(list)
    for i, tensor in enumerate(tensors):
        if tensor.layout == torch.strided and tensor.dtype in _STACKED and 0 < tensor.numel() <= _SMALL:
            alike[tensor.shape, tensor.dtype, tensor.device].append(i)
    found: dict[int, Stats | None] = {}
    step = max(1, CHUNK // _SMALL)
    for group in alike.values():
        for start in range(0, len(group), step):
            batch = group[start : start + step]
            found.update(zip(batch, _stats_of_alike([tensors[i] for i in batch]), strict=True))
    return [found.get(i) or stats(tensor) for i, tensor in enumerate(tensors)]


@torch.no_grad()
def _stats_of_alike(tensors: list[Tensor]) -> list[Stats | None]:
    """Measure tensors of one shape together. None stands for one with values that are not finite or moderate."""
    rows = torch.stack(tensors).reshape(len(tensors), -1).float()
    lows, highs, norms = rows.amin(1, True), rows.amax(1, True), torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    offsets = torch.arange(0, len(rows) * BINS, BINS, dtype=torch.int32, device=rows.device)
    index = _bin(rows, lows, (highs - lows) / BINS) + offsets[:, None]
    counts = index.reshape(-1).bincount(minlength=len(rows) * BINS).reshape(-1, BINS)
    return [
        Stats(bins, low, high, norm, 0) if _is_moderate(low, high) else None
        for bins, (low, high, norm) in zip(counts.tolist(), torch.cat([lows, highs, norms], 1).tolist(), strict=True)
    ]


def _is_moderate(low: float, high: float) -> bool:
    """Whether float32 will do. Very large or very small values would overflow the bins' width, or their squares."""
    return 1e-12 < max(-low, high) < 1e12 or low == high == 0


def _bin(values: Tensor, low: Tensor | float, width: Tensor | float) -> Tensor:
    """Each value's bin. ``histc`` is slower on a CPU, and raises on CUDA if deterministic algorithms are required."""
    # A constant tensor has bins of no width, which gives NaN.
    return (values - low).div_(width).nan_to_num_(0).clamp_(0, BINS - 1).to(torch.int8)


def _bounds(chunk: Tensor) -> list[float]:
    return [bound.item() for bound in chunk.aminmax()] if chunk.numel() else [math.inf, -math.inf]
