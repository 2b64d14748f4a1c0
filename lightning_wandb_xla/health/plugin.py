"""``health``: examines each rank, warns of each finding once, and keeps them all in the run's file."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator

from lightning_wandb_xla import loop, self_log
from lightning_wandb_xla.client import annotate
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.rows import STEP_KEY, Row, RowKind, Values
from lightning_wandb_xla.health import diagnostics, nonfinite
from lightning_wandb_xla.health.logs import KeepLogs
from lightning_wandb_xla.health.metrics import StepMetrics
from lightning_wandb_xla.job.status import RankStatus
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.session.plugins import Plugin, Workers
from lightning_wandb_xla.session.session import Session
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
        self._by_thread: dict[int, StepMetrics] = {}
        #: Where each key is logged.
        self._lines: dict[str, str | None] = {}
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
        followed = diagnostics.RankDiagnostics(job, rank, warn)
        self._by_thread[thread] = StepMetrics(job, rank)
        loop.listen(self._by_thread[thread])
        yield
        loop.forget(self._by_thread.pop(thread))
        followed.stop()

        def have_other_hosts_left() -> bool:
            job.sync(rank, blocking=True)
            return sum(one.pid != 0 or not one.running for one in job.statuses().values()) == rank.world_size

        # Their last step may have the finding.
        if rank.is_global_zero and job.mirror.reaches(rank) and self._lines and not job.outcome().has_ended_early:
            threads.poll(have_other_hosts_left, timeouts.store / 2)

    def on_row(self, row: Row, rank: Rank) -> None:
        metrics = self._by_thread.get(threading.get_ident())
        if metrics is None:
            return
        session, order = self.session, metrics.steps
        step = next(step for step in (row.data.get(STEP_KEY), row.step, order) if type(step) is int)

        def note(name: str, found: str | None) -> None:
            if found and order < session.job.own_status(rank).facts.get(name, [math.inf])[0]:
                session.job.set_fact(rank, name, [order, found])

        def check(values: Values) -> None:
            note(nonfinite.VALUE, nonfinite.first_value(values, step, self._lines))

        if row.kind is RowKind.MERGE_INTO_NEXT:
            row.on_read = lambda values: note(nonfinite.PARAMETER, nonfinite.first_parameter(values, step))
            return
        new_keys = row.data.keys() - self._lines.keys()
        if new_keys and len(self._lines) < _MOST_KEYS:
            here = frames.own_place(frames.stack_of(sys._getframe()))
            self._lines.update({key: self_log.line_that_logs(key) or here for key in new_keys})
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
            for cause, text in diagnostics.conclude(self._statuses).items():
                if cause in (nonfinite.VALUE, nonfinite.PARAMETER):
                    self._settled_at = min(self._settled_at, time.monotonic() + timeouts.nonfinite)
                    if not has_settled:
                        continue
                    alerts.append(text)
                if diagnostics.enter(job, cause, text):
                    warn(text)
            text = "\n\n".join(diagnostics.entered(job))
            is_new, self._saved = text != self._saved, text
        if is_new:
            client.try_call("save health.txt", lambda run: annotate.save_file(run, "health.txt", text + "\n"))
        # The main run sends one alert for all the hosts that it hears.
        if alerts and not (self._is_mirrored and job.host_run.info()) and job.folder.claim("alert"):
            client.try_call("send an alert", lambda run: annotate.alert(run, "A value is not finite", " ".join(alerts)))
