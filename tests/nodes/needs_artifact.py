"""SETUP WHO [SECONDS]: these ranks ask for an artifact in ``setup``, and wait so long for W&B. Rank 0 comes last."""

import sys
from pathlib import Path

import common
from common import note

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.session import artifacts
from lightning_wandb_xla.util.timeouts import timeouts

setup, who, *seconds = sys.argv[1:]
if seconds:
    timeouts.artifact = float(seconds[0])
    common.count_calls(artifacts, "_fetch")


class Model(common.Regression):
    def setup(self, stage):
        if who == "all" and self.global_rank == 0:
            common.wait_for("1")
        if who == "all" or self.global_rank == 1:
            folder = XlaSafeWandbLogger.download_artifact("data:latest", "data")
            artifact = self.logger.use_artifact("data:latest")
            text = folder and Path(folder, "a.txt").read_text()
            note("got", rank=self.global_rank, text=text, version=artifact and artifact.version)
            common.tell(str(self.global_rank))


if __name__ == "__main__":
    common.trainer(XlaSafeWandbLogger(project="p"), setup).fit(Model())
