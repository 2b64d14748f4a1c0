"""Runs every benchmark, prints the figures of docs/performance.rst and draws its chart."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt
import numpy as np

HERE = Path(__file__).resolve().parent
ENV = {
    **{"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"},
    **{"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v3-8", "PJRT_DEVICE": "CPU", "OMP_NUM_THREADS": "1"},
    "RES_OPTIONS": "attempts:0",
}
SCRIPTS = {
    "plain": "Trainer, self.log",
    "default": "With log_every_n_steps=50",
    "bar": "With prog_bar=True",
    "csv": "With a CSVLogger",
    "fabric": "Fabric, fabric.log_dict",
    "calls": "Fabric, 50 calls of fabric.log",
    "long": "Fabric, a step of 4 s",
    "many": "Ten times the metrics",
    "health": "With health and stall_timeout",
    "watch": "With watch at every step",
    "sync_dist": "With sync_dist=True",
}
#: The device's time for a step in milliseconds, the rounds, and the timed steps of a turn. Those include step 50.
DEVICE_TIME, ROUNDS, STEPS = 30, 3, 50
#: The same for the long step.
LONG_TIME, LONG_ROUNDS, LONG_STEPS = 4000, 1, 6


def run(script, *args, layout="1x1", ms=0):
    """What the script wrote."""
    print(f"Running {script} {' '.join(map(str, args))} with a device time of {ms} ms", file=sys.stderr)
    emulate = ["-m", "lightning_wandb_xla", "emulate", "--layout", layout, "--device-time", ms / 1000]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        command = list(map(str, [sys.executable, *emulate, HERE / f"{script}.py", *args]))
        env = os.environ | ENV
        if subprocess.run(command, cwd=folder, env=env, stdout=log, stderr=log).returncode:
            sys.exit(Path(log.name).read_text())
        return [json.loads(line) for line in Path(folder, f"{script}.jsonl").read_text().splitlines()]


def times(turns, script, kind):
    """By round."""
    return np.array([turn["ms"] for turn in turns if (turn["script"], turn["kind"]) == (script, kind)])


def ratios(turns, scripts):
    """To the step with no logger in the same round, so that a slow minute costs both alike."""
    found = {}
    for script in scripts:
        base = times(turns, script if len(times(turns, script, "none")) else "plain", "none")
        for kind in (kind for kind in ("stock", "ours") if len(times(turns, script, kind))):
            found[script, kind] = median(times(turns, script, kind) / base)
    if "health" in scripts and "plain" in scripts:
        ratio = median(times(turns, "health", "ours") / times(turns, "plain", "ours"))
        print(f"With health and stall_timeout, a step takes {ratio:.3f} of its time with our logger alone")
    return found


def measure(scripts):
    turns, short = [], [script for script in scripts if script not in ("sync_dist", "long")]
    if short:
        turns += run("steps", "xla", ROUNDS, STEPS, *short, ms=DEVICE_TIME)
    if "long" in scripts:
        turns += run("steps", "xla", LONG_ROUNDS, LONG_STEPS, "long", ms=LONG_TIME)
    bases = sorted({turn["script"] for turn in turns if turn["kind"] == "none"})
    print("With no logger a step takes, in ms:", *(f"{one} {median(times(turns, one, 'none')):.1f}" for one in bases))
    found = ratios(turns, [script for script in scripts if script != "sync_dist"])
    if "sync_dist" in scripts:
        found |= ratios(run("steps", "two cores", 2, STEPS, "sync_dist", layout="2x1", ms=DEVICE_TIME), ["sync_dist"])
    return found


def print_table(found):
    rows = [("Script", "Stock", "Ours")]
    for script, title in SCRIPTS.items():
        cells = (found.get((script, kind)) for kind in ("stock", "ours"))
        rows.append((title, *("n/a" if cell is None else f"{cell:.2f}" for cell in cells)))
    rule = "  ".join("=" * max(len(row[i]) for row in rows) for i in range(len(rows[0])))
    lines = ["  ".join(map(str.ljust, row, map(len, rule.split()))).rstrip() for row in rows]
    print("", rule, lines[0], rule, *lines[1:], rule, "", sep="\n")


def draw(found, ms, path):
    scripts = [script for script in SCRIPTS if (script, "stock") in found and script not in ("watch", "long", "calls")]
    figure, axis = plt.subplots(figsize=(8, 3.6), layout="constrained")
    for kind, label, shift, color in (("stock", "WandbLogger", -0.2, "darkgray"), ("ours", "Ours", 0.2, "tab:blue")):
        added = [100 * (found[script, kind] - 1) for script in scripts]
        bars = axis.barh(np.arange(len(scripts)) + shift, added, 0.4, color=color, label=label)
        axis.bar_label(bars, [f"{round(value)}%" for value in added], padding=3)
    axis.set_yticks(range(len(scripts)), [SCRIPTS[script] for script in scripts])
    axis.set_xlabel(f"Time that logging adds to a step, with a simulated device time of {ms} ms (%)")
    axis.spines[["top", "right"]].set_visible(False)
    axis.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def report_watch(hardware):
    turns = run("steps", hardware, 5, 20, "plain", "watch")
    stock, ours = (median(times(turns, "watch", kind) - times(turns, "plain", kind)) for kind in ("stock", "ours"))
    print(f"watch adds to a step on {hardware}: stock {stock:.1f} ms, ours {ours:.1f} ms, ratio {ours / stock:.2f}")


def report_calls():
    (found,) = run("calls")
    (stock, ours), (few, many) = (median(found["stock"]), median(found["ours"])), found["compile"]
    print(f"A row costs the host: stock {stock:.2f} ms, ours {ours:.2f} ms, ratio {ours / stock:.2f}")
    print(f"health and stall_timeout cost the host {median(found['health']):.2f} ms a step")
    print(f"watch compiles in {few:.1f} s for 10 tensors and {many:.1f} s for 100, ratio {many / few:.2f}")


def report_ranks():
    few, many = run("ranks")
    for one in (few, many):
        print(
            f"With {one['ranks']} ranks, each sends {one['bytes']} bytes in a round, which costs it"
            f" {one['send']:.3f} ms, and rank 0 {one['collect']:.2f} ms,"
            f" or {one['collect'] + one['read']:.2f} ms with health"
        )
    print(f"Ratio of a sender's cost: {many['send'] / few['send']:.2f}")


def main():
    parts = ["table", "xla", "cpu", "calls", "ranks"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=parts, help="the table, watch's devices, calls, ranks"
    )
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=SCRIPTS, help="rows of the table")
    parser.add_argument("--chart", help="where to save the chart")
    options = parser.parse_args()
    if "table" in options.only:
        print_table(found := measure(options.scripts))
        if options.chart:
            draw(found, DEVICE_TIME, options.chart)
    for hardware in (hardware for hardware in ("xla", "cpu") if hardware in options.only):
        report_watch(hardware)
    if "calls" in options.only:
        report_calls()
    if "ranks" in options.only:
        report_ranks()


if __name__ == "__main__":
    main()
