"""``make soak``: launches on an emulated v3-8 and on two nodes, with seeded delays and faults. It should count none."""

import argparse
import collections
import contextlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parent / "support"))

import common
import conftest  # noqa: F401 (it keeps the jobs off the network)
from harness import Job, two_nodes, until
from soaked import STEPS, plan

from lightning_wandb_xla.testing import Run


def launch(seed):
    fault, at, core, nodes = (plan(seed)[name] for name in ("fault", "at", "core", "nodes"))
    with tempfile.TemporaryDirectory() as folder:
        jobs = (
            two_nodes(folder, "soaked.py", seed, ranks=2)
            if nodes == 2
            else [Job(folder, "soaked.py", seed, layout="v3-8")]
        )
        hung = True
        with contextlib.suppress(AssertionError):
            for job in jobs:
                job.wait(None, seconds=110)
            hung = not until(lambda: not any(job.processes() for job in jobs), 15)
        for job in jobs:
            job.kill()
        runs, output = jobs[0].runs, "".join(job.output for job in jobs)
    run = runs[0] if runs else Run()
    rows, failure = run.series("tag"), run.summary.get("failure")
    due = common.tags(STEPS if fault is None else at - 6 if (fault, nodes) == ("kill", 1) else at)
    preempted = str(fault).startswith("sigterm")
    # On the first node, rank 0 may exit with its lost peer's error, or be stopped by torchrun before that.
    codes = {1, 143} if fault and nodes == 2 and not preempted else {143 if preempted else int(bool(fault))}
    if fault is None or preempted:
        is_blamed_rightly = failure is None and not run.tags
    elif fault == "raise":
        is_blamed_rightly = str(failure).startswith(f"core {core}: ValueError: boom (at soaked.py:")
    else:
        is_blamed_rightly = "failed" in run.tags and (
            nodes == 1 or f"core {core}:" in failure or "another host" in failure
        )
    counts = {
        "lost rows": len(set(due) - set(rows)),
        "doubled rows": len(rows) - len(set(rows) & set(common.tags(STEPS))),
        "extra runs": len(runs[1:]),
        "wrong exit states": run.exit_code not in codes or run.preempted != preempted,
        "wrong failures": not is_blamed_rightly,
        "hangs": hung,
    }
    wrong = [name for name, count in counts.items() if count]
    details = [run.exit_code, run.preempted, run.tags, failure, output[-5000:]] if wrong else []
    print(f"seed {seed}, {nodes} node(s), {fault or 'no fault'}: {wrong or 'ok'}", *details, flush=True)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds, totals = range(options.first_seed, options.first_seed + options.launches), collections.Counter()
    with ThreadPoolExecutor(2) as pool:
        for counts in pool.map(launch, seeds):
            totals.update(counts)
    print(dict(collections.Counter(plan(seed)["fault"] or "no fault" for seed in seeds)))
    print(", ".join(f"{int(count)} {name}" for name, count in totals.items()))
    sys.exit(any(totals.values()))
