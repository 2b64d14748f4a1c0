"""SETUP WHO: these ranks ask for an artifact in ``setup``. Rank 0 comes last."""

import sys
from pathlib import Path

import common
from common import note

from lightning_wandb_xla import XlaSafeWandbLogger

setup, who = sys.argv[1:]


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
