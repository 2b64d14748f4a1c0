"""The callbacks, for the ``lightning`` package."""

from lightning.pytorch import Callback
from lightning.pytorch.cli import SaveConfigCallback

from lightning_wandb_xla.adapter.callback import RankMixin, SaveConfigMixin


class XlaRankCallback(RankMixin, Callback):
    """Makes Lightning's rank-zero state follow each PJRT thread. Our logger adds it; add it yourself for any other."""


class WandbSaveConfigCallback(SaveConfigMixin, SaveConfigCallback):
    """For LightningCLI's ``save_config_callback``: puts the resolved config in the run, as config and as a file."""
