"""``make soak``: many launches on an emulated v3-8, with seeded delays and faults. Every count should be zero."""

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
from harness import Job, until
from soaked import STEPS, plan

from lightning_wandb_xla.testing import Run


def launch(seed):
    fault, at = plan(seed)["fault"], plan(seed)["at"]
    with tempfile.TemporaryDirectory() as folder:
        job, hung = Job(folder, "soaked.py", seed, layout="v3-8"), True
        with contextlib.suppress(AssertionError):
            job.wait(None, seconds=110)
            hung = not until(lambda: not job.processes(), 15)
        job.kill()
        runs, output = job.runs, job.output
    run = runs[0] if runs else Run()
    rows = run.series("tag")
    due = common.tags(STEPS if fault is None else at - 6 if fault == "kill" else at)
    preempted = fault in ("sigterm", "sigterm-group")
    counts = {
        "lost rows": len(set(due) - set(rows)),
        "doubled rows": len(rows) - len(set(rows) & set(common.tags(STEPS))),
        "extra runs": len(runs[1:]),
        "wrong exit states": (run.exit_code, run.preempted) != (143 if preempted else int(bool(fault)), preempted),
        "hangs": hung,
    }
    wrong = [name for name, count in counts.items() if count]
    print(f"seed {seed}, {fault or 'no fault'}: {wrong or 'ok'}", *([output[-5000:]] if wrong else []), flush=True)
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
