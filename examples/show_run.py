"""Prints what the offline runs below a folder hold: python show_run.py FOLDER"""

import sys

from lightning_wandb_xla.testing import read_runs

runs = read_runs(sys.argv[1])
print(f"\nRuns: {len(runs)}")
for run in runs:
    curve = run.series("train/loss")
    print(f"Run {run.id}: exit code {run.exit_code}, {len(run.history)} rows")
    print(f"train/loss: {len(curve)} rows for {len(dict(curve))} steps")
    for step, loss in curve:
        print(f"  step {step:3}  {loss:8.4f}  {'#' * round(50 * loss / max(value for _, value in curve))}")
    print("Each core's own last loss:")
    for key in sorted(key for key in run.summary if key.startswith("per_core/train/loss/")):
        print(f"  ordinal {key.rpartition('/')[2]}  {run.summary[key]:8.4f}")
    print(f"To view it:    wandb leet {run.path}\nTo upload it:  wandb sync {run.path}")
sys.exit(len(runs) != 1)
