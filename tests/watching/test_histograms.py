"""Histograms on the host and on XLA devices, against numpy and XLA's compiled graphs."""

import re

import pytest
import torch
from harness import Job
from histogram_cases import assert_matches_numpy, cases
from torch.overrides import TorchFunctionMode

from lightning_wandb_xla.watch import histogram


def assert_all_match(results, tensors):
    for stats, tensor in zip(results, tensors, strict=True):
        assert_matches_numpy(histogram.Stats(*stats).as_row("k", "n"), "k", "n", tensor)


@pytest.mark.parametrize("chunk", [histogram.CHUNK, 40_000])
def test_tensors_measured_together_match_numpy(monkeypatch, chunk):
    monkeypatch.setattr(histogram, "CHUNK", chunk)
    tensors = [*cases(), *(torch.randn(3, requires_grad=True) + i for i in range(5))]
    assert_all_match(histogram.stats_of_all(tensors), tensors)


def test_no_operation_is_one_that_deterministic_mode_refuses():
    """Every device takes the same path, so the calls seen here are those that CUDA gets."""
    calls = []

    class Record(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append((function.__name__, len(args), *(kwargs or {})))
            return function(*args, **(kwargs or {}))

    tensors = list(cases())
    with Record():
        histogram.stats_of_all(tensors)
    refusals = torch.use_deterministic_algorithms.__doc__.split("operations will throw")[1]
    refused = set(re.findall(r"\* :func:`[\w.]+\.(\w+)`", refusals))
    # It refuses bincount only with weights.
    assert {call for call in calls if call[0] in refused} <= {("bincount", 1, "minlength")}
    assert calls and "mm" in refused


def test_the_norm_of_many_like_values_does_not_drift():
    assert histogram.stats(torch.full((2048, 2048), 3.0)).norm == pytest.approx(3 * 2048)


def test_a_count_on_the_host_may_pass_32_bits():
    stats = histogram.stats(torch.sparse_coo_tensor([[0, 5]], [-1.0, 1.0], (2**33 + 3,)))
    assert stats.counts[32] == 2**33 + 1 and stats.nonfinite == 0


@pytest.mark.xla
def test_a_count_from_the_device_may_pass_32_bits():
    from lightning_wandb_xla.watch import histogram_xla

    row = torch.zeros(1, 134, dtype=torch.int32)
    row[0, 1:3] = torch.tensor([2**17, 12])  # These are the digits of the size.
    row[0, [3, 67]] = torch.tensor([2**17, 5], dtype=torch.int32)  # These are the digits of the first bin.
    (stats,) = histogram_xla.decode(row)
    assert (stats.counts[0], stats.nonfinite) == (2**33 + 5, 7)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    results = {}
    for env in ({}, {"CPU_NUM_DEVICES": "4"}):
        job = Job(tmp_path_factory.mktemp("job"), "histograms_on_xla.py", env={"XLA_FLAGS": "--xla_dump_to=hlo", **env})
        results |= torch.load(job.wait().folder / "results.pt")
    return results


def collectives(result):
    return sorted(re.findall(r"(\w+\[[\d,]*\])\S* (all-[\w-]+|collective-[\w-]+|reduce-scatter)\(", result["graph"]))


@pytest.mark.xla
@pytest.mark.parametrize("name", ["many", "larger", "long", "sharded", "replicated"])
@pytest.mark.slow
def test_one_execution_and_one_transfer_match_numpy(measured, name):
    result = measured[name]
    assert_all_match(result["stats"], result["tensors"])
    assert [result[cost] for cost in ("compiles", "executions", "transfers")] == [0, 1, 1]
    assert " scatter(" not in result["graph"] and ("s64[]" in result["graph"]) == (name == "long")


@pytest.mark.xla
@pytest.mark.slow
def test_a_count_on_the_device_carries_into_its_upper_digit(measured):
    first_bin = measured["long"]["stats"][0][0][0]
    assert measured["long"]["rows"][0, [3, 67]].tolist() == [1, first_bin - 2**16]


@pytest.mark.xla
@pytest.mark.slow
def test_more_tensors_of_the_same_shapes_add_little_code_and_memory(measured):
    few, many = measured["few"], measured["many"]
    assert many["graph"].count(" fusion(") < 1.5 * few["graph"].count(" fusion(")
    assert few["scratch"] > 0 and many["scratch"] - few["scratch"] < 2 * many["tensors"][0].nbytes


@pytest.mark.xla
@pytest.mark.slow
def test_scratch_memory_does_not_grow_with_the_tensors(measured):
    large, larger = measured["large"], measured["larger"]
    assert 0 < larger["scratch"] < 1.2 * large["scratch"] < larger["tensors"][0].nbytes / 2


@pytest.mark.xla
@pytest.mark.slow
def test_devices_share_only_bounds_and_sums_and_only_of_sharded_tensors(measured):
    assert sum("devices=" in sharding for sharding in measured["sharded"]["shardings"]) == 8
    assert collectives(measured["sharded"]) == [(one, "all-reduce") for one in ("f32[8,1]", "f32[8,2]", "s32[8,128]")]
    assert collectives(measured["replicated"]) == []
