"""The logger, for the ``lightning`` package."""

from lightning.pytorch.loggers import WandbLogger

from lightning_wandb_xla.adapter.logger import LoggerMixin


class XlaSafeWandbLogger(LoggerMixin, WandbLogger):
    """Log one exact Weights & Biases run from any number of cores. A drop-in replacement for ``WandbLogger``."""
