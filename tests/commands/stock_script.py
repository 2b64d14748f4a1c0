"""SETUP [subclass]: builds the stock logger by a name that was bound early, as a library does for its users."""

import os
import sys

is_torch_imported = "torch" in sys.modules

import common  # noqa: E402
from lightning.pytorch.loggers import WandbLogger  # noqa: E402


class Mine(WandbLogger):
    def log_metrics(self, metrics, step=None):
        super().log_metrics({**metrics, "mine": 1}, step)


class Model(common.Regression):
    def on_train_start(self):
        another = WandbLogger(mode="disabled")
        common.note("rank", kinds=[hasattr(logger, "_session") for logger in (self.logger, another)])


if __name__ == "__main__":
    if os.environ.get("JOB_INSTALLS"):
        import lightning_wandb_xla

        lightning_wandb_xla.install(per_core=True)
    common.note("main", is_torch_imported=is_torch_imported, arguments=sys.argv[1:])
    common.trainer((Mine if "subclass" in sys.argv else WandbLogger)(project="p"), sys.argv[1]).fit(Model())
