"""FOLDER PICTURE: draws the loss of the run that ``train.py`` has left in the folder. It needs matplotlib."""

import sys

import matplotlib.pyplot as plt

from lightning_wandb_xla.testing import read_run


def draw(run, path):
    figure, axis = plt.subplots(figsize=(8, 2.6), layout="constrained")
    keys = sorted(key for key in run.summary if key.startswith("per_core/train/loss/"))
    for index, key in enumerate(keys):
        label = None if index else "each core's own loss"
        axis.plot(*zip(*run.series(key), strict=True), color="silver", linewidth=1, label=label)
    axis.plot(*zip(*(curve := run.series("train/loss")), strict=True), "o-", markersize=4, label="train/loss")
    title = f"One run from {len(keys)} emulated cores: {len(curve)} rows of train/loss for {len(dict(curve))} steps"
    axis.set(title=title, xlabel="trainer/global_step", ylabel="loss")
    axis.spines[["top", "right"]].set_visible(False)
    axis.legend(frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    draw(read_run(sys.argv[1]), sys.argv[2])
