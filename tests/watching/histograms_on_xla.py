"""Histograms of XLA tensors, with XLA's own account of their cost: on one device, or under SPMD on several."""

import math
import os
import re
import shutil
from pathlib import Path

import torch
import torch_xla
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from lightning_wandb_xla.watch import histogram_loops, histogram_xla


def count(*metrics):
    return sum((met.metric_data(metric) or [0])[0] for metric in metrics)


def run(tensors):
    met.clear_all()
    result = histogram_xla.compute(tensors)
    torch_xla._XLAC._xla_sync_multi([result], devices=[], wait=False)
    (on_host,) = torch_xla._XLAC._xla_get_cpu_tensors([result])
    torch_xla._XLAC._xla_wait_device_ops([])
    return on_host


def measure(tensors):
    torch_xla.sync(wait=True)
    shutil.rmtree("hlo", ignore_errors=True)
    run(tensors)
    (graph,), (memory,) = (Path("hlo").glob(f"*after_optimizations{end}.txt") for end in ("", "-buffer-assignment"))
    rows = run(tensors)  # The costs are those of a later step.
    return {
        "rows": rows,
        "stats": [tuple(stats) for stats in histogram_xla.decode(rows)],
        "compiles": count("CompileTime"),
        "executions": count("ExecuteTime", "ExecuteReplicatedTime"),
        "transfers": count("TransferFromDeviceTime"),
        "graph": graph.read_text(),
        "scratch": sum(map(int, re.findall(r"size (\d+), preallocated-temp", memory.read_text()))),
        "shardings": [torch_xla._XLAC._get_xla_sharding_spec(tensor) for tensor in tensors],
        "tensors": [tensor.cpu() for tensor in tensors],
    }


def one_device():
    def model(layers):
        return [(torch.randn(shape) + i).to("xla") for i in range(layers) for shape in ((301, 500), (301,))]

    results = {"few": measure(model(3)), "many": measure(model(21))}
    histogram_loops.CHUNK = 1 << 16  # so that small tensors take many blocks
    for name, rows in (("large", 1_000), ("larger", 8_000)):
        results[name] = measure([(torch.randn(rows, 500) + i).to("xla") for i in range(3)])
    histogram_loops.LONG_AXIS = 100_000
    # One bin takes more than a count's lower digit can hold.
    return results | {"long": measure([torch.randn(200_001).relu().to("xla")])}


def spmd():
    xr.use_spmd()
    histogram_loops.CHUNK = 1 << 16
    line, square, shuffled = xs.Mesh([0, 1, 2, 3], (4,)), xs.Mesh([0, 1, 2, 3], (2, 2)), xs.Mesh([2, 0, 3, 1], (2, 2))

    def shard(tensor, mesh, *spec):
        return xs.mark_sharding(tensor.to("xla"), mesh, spec).global_tensor

    layer = torch.nn.Linear(6, 12).to("xla")
    xs.mark_sharding(layer.weight, line, (0, None))
    layer(torch.randn(8, 6).to("xla")).square().sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    # Values are far from zero, so that padding would move a bound if it were counted.
    dirty = torch.randn(601, 500) + 9
    dirty[::7, 3], dirty[-1, -1], dirty[:151] = math.nan, math.inf, math.nan  # The first device has nothing finite.
    whole = [torch.randn(5, 7).to("xla"), shard(torch.randn(5, 7), square, None, None)]
    tensors = [
        shard(dirty, line, 0, None),
        *(shard(torch.randn(5, 7) + 9 * i, shuffled, 1, 0) for i in range(1, 4)),
        *whole,
        shard(torch.randn(5, 7).bfloat16() + 9, square, None, 1),
        shard(torch.randn(5) + 9, line, 0),  # The last device holds only padding.
        layer.weight.detach(),
        layer.weight.grad,
    ]
    return {"sharded": measure(tensors), "replicated": measure(whole)}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save(spmd() if "CPU_NUM_DEVICES" in os.environ else one_device(), "results.pt")
