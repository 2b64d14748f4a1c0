"""Keeps the run's name, tags and notes alike in the processes that have it open."""

from lightning_wandb_xla.features.base import Feature
from lightning_wandb_xla.ranks.cores import Core


class ShareLabels(Feature):
    def on_tick(self) -> None:
        self.channel.share_labels()

    on_stage_start = after_last_flush = on_tick

    def on_stage_end(self, had_workers: bool) -> None:
        self.channel.share_labels()

    def on_core_end(self, core: Core, error: BaseException | None) -> None:
        self.channel.share_labels()
