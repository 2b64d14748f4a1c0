"""Shows the job's failures on the run as soon as a core has noted one, and clears them again."""

import threading
from typing import Any

from lightning_wandb_xla.features.base import Feature
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.job import failures
from lightning_wandb_xla.run import report


class ShowFailures(Feature):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._shown: list[list[str]] = []
        self._lock = threading.RLock()

    def on_tick(self) -> None:
        with self._lock:
            if self.channel.connection is not None and (found := failures.found(self.channel.folder)) != self._shown:
                self._shown = found
                self.channel.share_labels()
                self.channel.call("show the failure on the run", self._show)
                self.channel.share_labels()

    on_stage_start = before_last_flush = after_last_flush = on_tick

    def on_stage_end(self, had_workers: bool) -> None:
        self.on_tick()

    def _show(self, run: Any) -> None:
        if self.channel.labels is not None:
            self.channel.labels.take_page_edits()
        report.show(run, self._shown)
