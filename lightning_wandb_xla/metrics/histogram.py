"""A tensor's histogram, norm and count of non-finite values, computed where the tensor is."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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

    def as_row(self, kind: str, name: str) -> dict[str, Any]:
        """Return them in the form that ``wandb.watch`` stores."""
        row: dict[str, Any] = {f"{kind}_nonfinite/{name}": self.nonfinite}
        if total := sum(self.counts):
            if self.low == self.high:
                margin = max(0.5, math.ulp(self.low))
                values, bins = [total], [self.low - margin, self.high + margin]
            else:
                values, bins = self.counts, _EDGES.dot((self.low, self.high)).tolist()
            row[f"{kind}/{name}"] = {"_type": "histogram", "values": values, "bins": bins}
            row[f"{kind}_norm/{name}"] = self.norm
        return row


def stats(tensor: Tensor) -> Stats:
    """Measure a tensor that is not on an XLA device."""
    tensor, zeros = tensor.detach(), 0
    if tensor.layout != torch.strided:
        values = tensor.to_sparse_coo().coalesce().values()
        tensor, zeros = values, tensor.numel() - values.numel()
    flat = tensor.reshape(-1)
    chunks = flat.split(CHUNK) if flat.numel() > CHUNK else [flat]
    low, high = (0.0, 0.0) if zeros else (math.inf, -math.inf)
    finite, dirty = 0, set()
    for i, chunk in enumerate(chunks):
        bounds = _bounds(chunk)
        if not all(map(math.isfinite, bounds)):  # rare, and the only case that needs a mask
            dirty.add(i)
            chunk = chunk[chunk.isfinite()]
            bounds = _bounds(chunk)
        if chunk.numel():
            low, high, finite = min(low, bounds[0]), max(high, bounds[1]), finite + chunk.numel()
    counts, norm = np.zeros(BINS, np.int64), 0.0
    if finite:
        scale = 1.0 if _is_moderate(low, high) else 2.0 ** (math.frexp(max(-low, high))[1] - 1)
        for i, chunk in enumerate(chunks):
            chunk = chunk[chunk.isfinite()] if i in dirty else chunk
            if scale != 1:
                chunk = chunk.double() / scale
            elif chunk.dtype != torch.float64:
                chunk = chunk.float()
            index = _bin(chunk, low / scale, (high / scale - low / scale) / BINS)
            counts += index.bincount(minlength=BINS).cpu().numpy()
            # On a CPU, vector_norm is off by several percent for a chunk of like values.
            norm = math.hypot(norm, math.sqrt(chunk.square().sum().item()) * scale)
    if zeros:
        counts[0 if low == high else min(BINS - 1, int(-low / (high - low) * BINS))] += zeros
    return Stats(counts.tolist(), low, high, norm, tensor.numel() - finite)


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
    return [bound.item() for bound in chunk.aminmax()] if chunk.numel() else [0.0, 0.0]
