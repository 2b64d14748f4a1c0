"""Shows the job's failures or its preemption on the run as soon as a core has noted them, and clears failures again."""

import threading
from typing import Any

from lightning_wandb_xla.features.base import Feature
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.job import failures, notes
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run import report
from lightning_wandb_xla.run.rows import Row


class ShowFailures(Feature):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._shown: list[list[str]] = []
        #: A resumed run keeps its earlier failure until it trains again, since the restart may die in its set-up.
        self._shows_earlier = False
        self._is_marked = self._has_row = self._is_settled = False
        self._lock = threading.RLock()

    def on_open(self) -> None:
        self._shows_earlier = self.channel.folder.has(notes.EARLIER_FAILURE)

    def on_row(self, row: Row, core: Core) -> None:
        if not self._has_row and self.channel.is_written_by(core):
            self._has_row = True
            self.channel.folder.remove(notes.EARLIER_FAILURE)

    def on_tick(self) -> None:
        if not self.channel.is_companion:  # whose job may outlive rank 0's store
            self.channel.owner.ledger.poll(self.channel.owner.core())
        self._update()

    def on_stage_start(self) -> None:
        self._is_settled = False
        self._update()

    def on_stage_end(self, had_workers: bool) -> None:
        self.before_last_flush()

    def on_core_end(self, core: Core, error: BaseException | None) -> None:
        if self._shows_earlier and error is None:  # this process may be the only one that knows of it
            self._update()

    def on_sigterm(self) -> None:
        self._update()

    def before_last_flush(self) -> None:
        self._is_settled = True
        self._update()

    after_last_flush = before_last_flush

    def close(self) -> None:
        self.channel.owner.ledger.wait()

    def _update(self) -> None:
        with self._lock:
            if self.channel.connection is None:
                return
            judged = failures.judge(self.channel.folder, self._is_settled)
            if judged.is_preempted and not self._is_marked:
                self._is_marked = True
                self.channel.call("mark the run as preempted", report.mark_as_preempted)
            found = [[cause.line, cause.trace] for cause in judged.failures]
            has_recovered = self._shows_earlier and not self.channel.folder.has(notes.EARLIER_FAILURE)
            if found != self._shown or has_recovered:
                self._shown, self._shows_earlier = found, False
                self.channel.share_labels()
                self.channel.call("show the failure on the run", self._show)
                self.channel.share_labels()

    def _show(self, run: Any) -> None:
        if self.channel.labels is not None:
            self.channel.labels.take_page_edits()
        report.show(run, self._shown)
