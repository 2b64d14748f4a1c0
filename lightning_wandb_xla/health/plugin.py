"""``health``'s findings: examines each core, warns of each finding once, and keeps them all in the run's file."""

import functools
import sys
import threading
import time
from typing import Any

from lightning_wandb_xla.diagnosis import findings, nonfinite
from lightning_wandb_xla.diagnosis.examiner import Examiner
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.features.following import CoreFeature
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.metrics.values import Sink
from lightning_wandb_xla.notices import warn
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run import report
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.upstream import lightning_metrics, places
from lightning_wandb_xla.upstream.lightning_metrics import step_key

#: Cores read their values at different times. So long after the first non-finite one, all have told of theirs.
SETTLING = 5.0
_MOST_KEYS = 1000


class Diagnose(CoreFeature[Examiner]):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._folder = channel.folder
        self._lines: dict[str, str] = {}  # where each key is logged
        self._concluding = threading.RLock()
        self._evidence_stamp: object = None
        self._found: dict[str, str] = {}  # not yet entered
        self._nonfinite_since: float | None = None
        self._saved: list[str] = []

    def start(self, core: Core) -> Examiner:
        return Examiner(self._folder, core, self.channel.once, warn)

    def stop(self, kept: Examiner, error: BaseException | None) -> None:
        kept.stop()

    def on_progress(self, step: int | None) -> None:
        if step is None and (examiner := self.mine()) is not None:
            examiner.on_evaluated_batch()

    # Values that are not finite

    def on_row(self, row: Row, core: Core) -> tuple[Row, Sink | None] | None:
        if (examiner := self.mine()) is None:
            return None
        if (new := row.data.keys() - self._lines.keys()) and len(self._lines) < _MOST_KEYS:
            here = places.own_place(places.stack_of(sys._getframe()))
            self._lines.update({key: lightning_metrics.line_that_logs(key) or here or "" for key in new})
        check = functools.partial(nonfinite.check_values, examiner.evidence, _moment(examiner, row), self._lines)
        # A reduced value is not finite on any rank if it is not on one, so the rank's own is checked in its place.
        unsynced = {key: value for key, value in (row.own or {}).items() if value is not row.data.get(key)}
        row.on_read = lambda values: check({key: value for key, value in values.items() if key not in unsynced})
        return (Row(unsynced, on_read=check), None) if unsynced else None

    def on_watched_row(self, row: Row) -> None:
        if (examiner := self.mine()) is not None:
            row.on_read = functools.partial(nonfinite.check_watched, examiner.evidence, _moment(examiner, row))

    # Conclusions

    def on_tick(self) -> None:
        self._conclude(is_final=False)

    def on_stage_end(self, had_workers: bool) -> None:
        if had_workers:  # the next launch's cores count their steps and optimizers anew
            self._conclude(is_final=True)
            self._folder.remove(*self._folder.read_all(notes.EVIDENCE.each))

    def after_last_flush(self) -> None:
        self._conclude(is_final=True)

    def _conclude(self, is_final: bool) -> None:
        with self._concluding:
            if (stamp := self._folder.stamp(notes.EVIDENCE.each)) != self._evidence_stamp:
                self._evidence_stamp = stamp
                self._found = findings.from_evidence(self._folder, self.channel.knows_all_hosts)
            self._enter(is_final)
            if self.channel.connection is not None and (entered := findings.entered(self._folder)) != self._saved:
                self._saved = entered
                self.channel.call("save health.txt", functools.partial(report.show_findings, findings=entered))

    def _enter(self, is_final: bool) -> None:
        nonfinite_causes = [cause for cause in self._found if cause.startswith(findings.NONFINITE)]
        if nonfinite_causes and self._nonfinite_since is None:
            self._nonfinite_since = time.monotonic()
        has_settled = is_final or time.monotonic() > (self._nonfinite_since or 0) + SETTLING
        alert = " ".join(self._found[cause] for cause in nonfinite_causes) if has_settled else ""
        for cause in [cause for cause in self._found if has_settled or cause not in nonfinite_causes]:
            if findings.enter(self._folder, cause, text := self._found.pop(cause)):
                warn(text)
        if alert and self.channel.sends_alerts and self._folder.claim(notes.WARNED.of("alert")):
            self.channel.call("send an alert", functools.partial(report.alert_of_nonfinite, text=alert))


def _moment(examiner: Examiner, row: Row) -> nonfinite.Moment:
    steps: list[Any] = [row.data.get(step_key()), row.step, examiner.optimizer_steps]
    return nonfinite.Moment(examiner.optimizer_steps, next(step for step in steps if type(step) is int))
