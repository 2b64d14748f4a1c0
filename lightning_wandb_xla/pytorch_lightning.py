"""The same three classes, for the standalone ``pytorch_lightning`` package."""

from pytorch_lightning import Callback
from pytorch_lightning.cli import SaveConfigCallback
from pytorch_lightning.loggers import WandbLogger

from lightning_wandb_xla.adapter.callback import RankMixin, SaveConfigMixin
from lightning_wandb_xla.adapter.logger import LoggerMixin

__all__ = ["WandbSaveConfigCallback", "XlaRankCallback", "XlaSafeWandbLogger"]


class XlaSafeWandbLogger(LoggerMixin, WandbLogger):  # type: ignore[misc]
    """Log one exact Weights & Biases run from any number of cores. A drop-in replacement for ``WandbLogger``."""


class XlaRankCallback(RankMixin, Callback):  # type: ignore[misc]
    """Makes Lightning's rank-zero state follow each PJRT thread. Our logger adds it; add it yourself for any other."""


class WandbSaveConfigCallback(SaveConfigMixin, SaveConfigCallback):  # type: ignore[misc]
    """For LightningCLI's ``save_config_callback``: puts the resolved config in the run, as config and as a file."""
