"""Warns of a pending XLA tensor that one core logs and the others do not."""

from lightning_wandb_xla.features.base import Feature
from lightning_wandb_xla.job import failures


class WarnOfLoneKeys(Feature):
    def on_tick(self) -> None:
        self.channel.pending_keys.check(all_have_left=False)

    def on_stage_end(self, had_workers: bool) -> None:
        if had_workers:
            self.before_last_flush()

    def before_last_flush(self) -> None:
        if not failures.has_ended_early(self.channel.folder):  # else the other cores may not have come as far
            self.channel.pending_keys.check(all_have_left=True)
