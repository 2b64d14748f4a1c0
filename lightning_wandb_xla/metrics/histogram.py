"""A tensor's histogram, norm and count of non-finite values, computed where the tensor is."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

BINS = 64
#: Elements a pass. It bounds the memory, and keeps counts exact in float32.
CHUNK = 1 << 22


class Stats(NamedTuple):
    """All but ``nonfinite`` describe the finite values."""

    counts: list[int]
    low: float
    high: float
    norm: float
    nonfinite: int

    def as_row(self, kind: str, name: str) -> dict[str, Any]:
        """In the form that ``wandb.watch`` stores."""
        row: dict[str, Any] = {f"{kind}_nonfinite/{name}": self.nonfinite}
        if total := sum(self.counts):
            if self.low == self.high:
                margin = max(0.5, math.ulp(self.low))
                values, bins = [total], [self.low - margin, self.high + margin]
            else:
                values, bins = self.counts, (2 * np.linspace(self.low / 2, self.high / 2, BINS + 1)).tolist()
            row[f"{kind}/{name}"] = {"_type": "histogram", "values": values, "bins": bins}
            row[f"{kind}_norm/{name}"] = self.norm
        return row


def stats(tensor: Tensor) -> Stats:
    """For any tensor that is not on an XLA device."""
    tensor, zeros = tensor.detach(), 0
    if tensor.layout != torch.strided:
        values = tensor.to_sparse_coo().coalesce().values()
        tensor, zeros = values, tensor.numel() - values.numel()
    chunks = tensor.reshape(-1).split(CHUNK)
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
        # Very large or very small values would overflow float32 in the bins' width, or in their squares.
        largest = max(-low, high)
        scale = 1.0 if 1e-12 < largest < 1e12 or largest == 0 else 2.0 ** math.frexp(largest)[1] / 2
        for i, chunk in enumerate(chunks):
            chunk = chunk[chunk.isfinite()] if i in dirty else chunk
            chunk = chunk.double() / scale if scale != 1 else chunk if chunk.dtype == torch.float64 else chunk.float()
            counts += chunk.histc(BINS, low / scale, high / scale).cpu().numpy().astype(np.int64)
            norm = math.hypot(norm, torch.linalg.vector_norm(chunk).item() * scale)
    if zeros:
        counts[0 if low == high else min(BINS - 1, int(-low / (high - low) * BINS))] += zeros
    return Stats(counts.tolist(), low, high, norm, tensor.numel() - finite)


def _bounds(chunk: Tensor) -> list[float]:
    return [bound.item() for bound in chunk.aminmax()] if chunk.numel() else [0.0, 0.0]
