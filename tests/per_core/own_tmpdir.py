"""SHARED: a ``ddp`` fit whose second rank has a temporary folder of its own, and with 0 cannot see the first's."""

import os
import sys
import tempfile

import common

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.job import folder

if os.environ.get("LOCAL_RANK") == "1":
    os.mkdir("tmp")
    tempfile.tempdir = os.path.abspath("tmp")
    if sys.argv[1] == "0":  # as in a container: the same path is another place
        move = folder.SharedFolder.move
        folder.SharedFolder.move = lambda self, path: move(self, folder.path_for(os.path.basename(path)))
common.trainer(XlaSafeWandbLogger(per_core=True), "ddp").fit(common.Regression())
