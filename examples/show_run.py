"""Prints what the offline runs below a folder hold."""

import argparse
import sys

from lightning_wandb_xla.testing import read_runs


def own_losses(run):
    return sorted(key for key in run.summary if key.startswith("per_core/train/loss/"))


def show(run):
    curve = run.series("train/loss")
    print(f"Run {run.id}: exit code {run.exit_code}, {len(run.history)} rows")
    print(f"train/loss: {len(curve)} rows for {len(dict(curve))} steps")
    for step, loss in curve:
        print(f"  step {step:3}  {loss:8.4f}  {'#' * round(50 * loss / max(value for _, value in curve))}")
    print("Each core's own last loss:")
    for key in own_losses(run):
        print(f"  core {key.rpartition('/')[2]}  {run.summary[key]:8.4f}")
    print(f"To view it:    wandb leet {run.path}\nTo upload it:  wandb sync {run.path}")


def draw(run, path):
    import matplotlib.pyplot as plt

    figure, axis = plt.subplots(figsize=(8, 2.6), layout="constrained")
    for index, key in enumerate(keys := own_losses(run)):
        label = None if index else "each core's own loss"
        axis.plot(*zip(*run.series(key), strict=True), color="silver", linewidth=1, label=label)
    axis.plot(*zip(*(curve := run.series("train/loss")), strict=True), "o-", markersize=4, label="train/loss")
    title = f"One run from {len(keys)} emulated cores: {len(curve)} rows of train/loss for {len(dict(curve))} steps"
    axis.set(title=title, xlabel="trainer/global_step", ylabel="loss")
    axis.spines[["top", "right"]].set_visible(False)
    axis.legend(frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--picture", help="where to save a chart of the loss; this needs matplotlib")
    options = parser.parse_args()
    runs = read_runs(options.folder)
    print(f"\nRuns: {len(runs)}")
    for run in runs:
        show(run)
    if options.picture and runs:
        draw(runs[0], options.picture)
    sys.exit(len(runs) != 1)
