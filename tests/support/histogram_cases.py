"""Seeded tensors that a histogram must get right, and the check against numpy."""

import math

import numpy as np
import pytest
import torch


def cases():
    torch.manual_seed(0)
    dirty = torch.randn(200_001)  # more than one chunk on XLA, and no multiple of it
    dirty[::7], dirty[1::1000], dirty[-1] = math.nan, math.inf, -math.inf
    yield from (
        dirty,
        torch.randn(70_000) + 5,
        torch.randn(3, 5, 7),
        torch.randn(300).bfloat16(),
        torch.randn(300).half(),
    )
    yield from (torch.full((5,), 3.0), torch.zeros(4), torch.tensor(2.0), torch.empty(0), torch.full((3,), math.nan))
    yield from (torch.tensor([-3e38, 3e38, 1e37]), torch.randn(100) * 1e-25, torch.randn(100).double() * 1e200)
    yield from (torch.tensor([0.0, 0, 3, 0, 7]).to_sparse(), torch.zeros(3).to_sparse(), torch.randn(9, 8).T)
    for size in torch.randint(2, 500, (5,)).tolist():
        yield torch.randn(size) * 10 ** torch.randn(()).mul(3) + torch.randn(())


def assert_matches_numpy(row, kind, name, tensor):
    values = tensor.detach().to_dense().double().numpy().ravel()
    finite = values[np.isfinite(values)]
    assert row[f"{kind}_nonfinite/{name}"] == values.size - finite.size
    if not finite.size:
        assert f"{kind}/{name}" not in row and f"{kind}_norm/{name}" not in row
        return
    assert row[f"{kind}_norm/{name}"] == pytest.approx(math.hypot(*finite), rel=1e-3, abs=0)
    found = row[f"{kind}/{name}"]
    counts, edges = np.histogram(finite, 1 if finite.min() == finite.max() else 64)
    assert found["_type"] == "histogram" and sum(found["values"]) == finite.size
    slack = 1e-6 * max(abs(edges[0]), abs(edges[-1]))  # float32 rounding
    assert found["bins"] == pytest.approx(edges, abs=slack)
    at_edge = [np.sum(np.abs(finite - edge) <= slack) for edge in edges[1:]]
    assert np.all(np.abs(np.cumsum(found["values"]) - np.cumsum(counts)) <= at_edge)
