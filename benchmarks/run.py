"""Runs every benchmark, prints the tables of docs/performance.rst and draws its chart."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

HERE = Path(__file__).resolve().parent
ENV = {
    **{"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"},
    **{"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v3-8", "PJRT_DEVICE": "CPU", "OMP_NUM_THREADS": "1"},
    **{"GLOO_SOCKET_IFNAME": "lo", "RES_OPTIONS": "attempts:0"},  # torch.distributed stays on loopback, and off DNS
}
LAYOUTS = {"xla": "1x1", "4x1": "4x1", "cpu": None, "ddp": None}
CASES = [f"{hardware}-{model}" for hardware in LAYOUTS for model in ("small", "wide")]
MEASURES = {"Logging 10 metrics": "", "Watching 24 tensors": "+watch"}


def run(script, *args, layout=None):
    """What the script wrote."""
    emulate = ["-m", "lightning_wandb_xla", "emulate", "--layout", layout] if layout else []
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        command = [sys.executable, *emulate, HERE / f"{script}.py", *args]
        if subprocess.run(command, cwd=folder, env=os.environ | ENV, stdout=log, stderr=log).returncode:
            sys.exit(Path(log.name).read_text())
        return [json.loads(line) for line in next(Path(folder).glob(f"{script}.json*")).read_text().splitlines()]


def quartiles(values):
    return statistics.quantiles(values, method="inclusive")


def spread(values):
    return "{1:.1f} ({0:.1f} to {2:.1f})".format(*quartiles(values))


def ratio(stock, ours):
    """A ratio to a cost that is lost in the noise would mean nothing."""
    return f"{statistics.median(ours) / statistics.median(stock):.2f}" if quartiles(stock)[0] > 0 else "noise"


def print_table(title, *rows):
    rule = "  ".join("=" * max(len(row[i]) for row in rows) for i in range(len(rows[0])))
    lines = ["  ".join(map(str.ljust, row, map(len, rule.split()))).rstrip() for row in rows]
    print(f"\n{title}\n", rule, lines[0], rule, *lines[1:], rule, sep="\n")


def series(rows, variant, key="ms", core=0):
    """By round, after the one that compiles."""
    return {row["round"]: row[key] for row in rows if (row["variant"], row["core"]) == (variant, core) and row["round"]}


def added(rows, variant, base, **which):
    """Round by round, so that a slow second costs both alike."""
    bases = series(rows, base, **which)
    return [value - bases[round] for round, value in series(rows, variant, **which).items()]


def report_steps(results):
    """Returns what the two loggers add, by measure and case."""
    costs = {}
    for title, suffix in MEASURES.items():
        table, costs[title] = [("Case", "Step, no logger", "Stock adds", "Ours adds", "Ratio")], {}
        for case, rows in results.items():
            stock, ours = (added(rows, kind + suffix, kind if suffix else "none") for kind in ("stock", "ours"))
            table.append((case, spread(series(rows, "none").values()), spread(stock), spread(ours), ratio(stock, ours)))
            costs[title][case] = {"stock": quartiles(stock), "ours": quartiles(ours)}
        print_table(f"{title}: milliseconds a step, median (quartiles)", *table)
    return costs


def draw(costs, path):
    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for axis, (title, cases) in zip(axes, costs.items(), strict=True):
        for kind, shift, color in (("stock", -0.2, "darkgray"), ("ours", 0.2, "tab:blue")):
            low, middle, high = np.transpose([case[kind] for case in cases.values()])
            whiskers = {"xerr": [middle - low, high - middle], "error_kw": {"linewidth": 0.8}}
            axis.barh(np.arange(len(cases)) + shift, middle, 0.4, color=color, label=kind, **whiskers)
        axis.set(title=title, xlabel="milliseconds added to a step (median, quartiles)")
        axis.set_yticks(range(len(cases)), cases)
    axes[0].invert_yaxis()
    axes[1].legend(frameon=False)
    figure.savefig(path, dpi=90)


def report_counters(rows):
    table = [("Logger", "Transfers, core 0", "Transfers, core 1", "Executions", "Compiles")]
    for variant in ("stock", "ours", "stock+watch", "ours+watch"):
        columns = (("transfers", 0), ("transfers", 1), ("executions", 0))
        counts = [statistics.median(added(rows, variant, "none", key=key, core=core)) for key, core in columns]
        counts.append(sum(row["compiles"] for row in rows if (row["variant"], row["core"]) == (variant, 0)))
        table.append((variant, *(f"{count:g}" for count in counts)))
    print_table("XLA's counters on 4x1, beyond no logger: a step, but compiles in all", *table)


def report_calls(found):
    stock, ours = found["stock"], found["ours"]
    print(f"\nlog_metrics, microseconds: stock {spread(stock)}, ours {spread(ours)}, ratio {ratio(stock, ours)}")
    for name, factors in found["growth"].items():
        print(f"Ten times the {name}: {spread(factors)} times the time")
    print("Resident MiB after each 20,000 rows:", ", ".join(f"{size:.0f}" for size in found["memory"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="at least 10")
    parser.add_argument("--only", nargs="+", choices=[*CASES, "calls"], default=[*CASES, "calls"])
    parser.add_argument("--chart", help="where to save the chart")
    options = parser.parse_args()
    results = {}
    for case in (case for case in CASES if case in options.only):
        print(f"Running {case}", file=sys.stderr)
        hardware, model = case.split("-")
        results[case] = run("steps", hardware, model, str(options.rounds), layout=LAYOUTS[hardware])
    if results:
        costs = report_steps(results)
        if options.chart:
            draw(costs, options.chart)
    if "4x1-small" in results:
        report_counters(results["4x1-small"])
    if "calls" in options.only:
        report_calls(*run("calls"))


if __name__ == "__main__":
    main()
