"""``health``: examines each rank, warns of each finding once, and keeps them all in the run's file."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Iterator

from lightning_wandb_xla import loop, self_log
from lightning_wandb_xla.client import annotate
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.rows import STEP_KEY, Row, RowKind
from lightning_wandb_xla.health import diagnostics, findings, nonfinite
from lightning_wandb_xla.health.diagnostics import RankDiagnostics
from lightning_wandb_xla.health.logs import KeepLogs
from lightning_wandb_xla.health.metrics import StepMetrics
from lightning_wandb_xla.job.status import RankStatus
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.session.plugins import Plugin, Workers
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.stage import this_thread
from lightning_wandb_xla.stalls.plugin import Stalls
from lightning_wandb_xla.util import frames, threads
from lightning_wandb_xla.util.log import warn
from lightning_wandb_xla.util.timeouts import timeouts

_MOST_KEYS = 1000


class Health(Plugin):
    #: When all ranks will have told of their first value that is not finite.
    _settled_at = math.inf
    #: Whether the ranks have reached rank 0 through the store, which may be gone by the end.
    _is_mirrored = False
    #: What the run's file holds.
    _saved = ""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        #: For each rank at work: its values, its diagnostics, and the line that has logged each key directly.
        self._by_thread: dict[int, tuple[StepMetrics, RankDiagnostics, dict[str, str]]] = {}
        #: The last that has been heard of each rank. Another host's status is gone soon after its stage.
        self._statuses: dict[int, RankStatus] = {}
        self._lock = threads.new_lock()

    @contextlib.contextmanager
    def on_launch(self, workers: Workers | None) -> Iterator[None]:
        self.session.plugin(KeepLogs)  # it has the logs of a writer that is killed
        yield
        if workers:  # the next launch's ranks count their steps and optimizers anew
            self.on_finish(self.session.host_client)
            self._statuses = {}

    @contextlib.contextmanager
    def on_rank(self, rank: Rank) -> Iterator[None]:
        job, thread = self.session.job, threading.get_ident()
        self.session.plugin(Stalls)
        self.session.plugin(KeepLogs)
        metrics, followed = StepMetrics(job, rank), RankDiagnostics(job, rank, warn, self.session.options.ignored)
        *_, lines = self._by_thread[thread] = metrics, followed, {}
        loop.listen(metrics)
        yield
        del self._by_thread[thread]
        loop.forget(metrics)
        followed.stop()

        def have_other_hosts_left() -> bool:
            job.sync(rank, blocking=True)
            return sum(one.pid != 0 or not one.running for one in job.statuses().values()) == rank.world_size

        # Their last step may have the finding.
        if rank.is_global_zero and job.mirror.reaches(rank) and lines and not job.outcome().has_ended_early:
            threads.poll(have_other_hosts_left, timeouts.store / 2)

    def on_row(self, row: Row, rank: Rank) -> None:
        if threading.get_ident() not in self._by_thread:
            return
        metrics, followed, known_lines = self._by_thread[threading.get_ident()]
        session, order, checker = self.session, metrics.steps, followed.values
        step = next(step for step in (row.data.get(STEP_KEY), row.step, order) if type(step) is int)
        if row.kind is RowKind.MERGE_INTO_NEXT:
            row.on_read = functools.partial(checker.check_watched, order=order, step=step)
            return
        lines = self_log.lines_of(this_thread.trainer)
        new_keys = row.data.keys() - known_lines.keys()
        if new_keys and len(known_lines) < _MOST_KEYS:  # a call of the Trainer's has no line of the user's
            known_lines.update(dict.fromkeys(new_keys, frames.own_place(frames.here()) or ""))
        lines |= {str(key): line for key, line in known_lines.items() if line}
        check = functools.partial(checker.check, order=order, step=step, lines=lines)
        checker.check_waiting(step, row.data)
        # A reduced value is not finite on any rank if it is not on one, so the rank's own is checked in its place.
        unsynced = {key: value for key, value in (row.own or {}).items() if value is not row.data.get(key)}
        row.on_read = lambda values: check({key: values[key] for key in values if key not in unsynced})
        if unsynced:
            session.recorder.record(Row(unsynced, on_read=check), None)
        values = session.writes_for_host(rank) and metrics.take()
        if values and rank.is_global_zero:  # a row of ours would renumber each later one
            row.data |= values | row.data
        elif values and session.host_client:
            session.host_client.send(Row({**values, STEP_KEY: step}, kind=RowKind.SEPARATE))

    def on_tick(self, client: RunClient | None) -> None:
        self._conclude(client, time.monotonic() > self._settled_at)

    def on_finish(self, client: RunClient | None) -> None:
        self._conclude(client, has_settled=True)

    def _conclude(self, client: RunClient | None, has_settled: bool) -> None:
        """Until it ``has_settled``, another rank may yet tell of an earlier value that was not finite."""
        if client is None:
            return
        job, alerts = self.session.job, []
        with self._lock:
            self._statuses |= job.statuses()
            self._is_mirrored |= any(status.is_mirrored for status in self._statuses.values())
            for finding in diagnostics.conclude(self._statuses, self.session.options.ignored):
                if finding.cause in (nonfinite.VALUE, nonfinite.PARAMETER):
                    self._settled_at = min(self._settled_at, time.monotonic() + timeouts.nonfinite)
                    if not has_settled:
                        continue
                    alerts.append(finding.text)
                if findings.enter(job, finding):
                    warn(finding.text)
            text = "\n\n".join(finding.text for finding in findings.entered(job))
            is_new, self._saved = text != self._saved, text
        if is_new:
            client.try_call("save health.txt", lambda run: annotate.save_file(run, "health.txt", text + "\n"))
        # The main run sends one alert for all the hosts that it hears.
        if alerts and not (self._is_mirrored and job.host_run.info()) and job.folder.claim("alert"):
            client.try_call("send an alert", lambda run: annotate.alert(run, "A value is not finite", " ".join(alerts)))
