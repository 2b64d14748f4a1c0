"""The live parts behind one logger in one process. A forked child gets new ones."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import failures
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.metrics import backlog, per_core, relay, steps
from lightning_wandb_xla.metrics.pending_keys import PendingKeys
from lightning_wandb_xla.metrics.recorder import Recorder
from lightning_wandb_xla.monitor import logs, watchdog
from lightning_wandb_xla.monitor.monitor import Monitor
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import ALONE, Core
from lightning_wandb_xla.run import losses, report, sender
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.labels import Labels
from lightning_wandb_xla.run.losses import Losses
from lightning_wandb_xla.run.models import Uploads
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.run.sender import Sender
from lightning_wandb_xla.upstream import wandb_run

TICK = 0.5
#: The seconds between two uploads of the cores' logs.
LOG_PERIOD = 30.0


class Parts:
    """Carries rows from this process's cores to its connection. It decides nothing of roles or endings."""

    def __init__(self, folder: SharedFolder, once: Once, defer: Callable[[], bool]) -> None:
        self._folder, self._once = folder, once
        self.losses = Losses(folder)
        self.sender = Sender(self.losses.add)
        self.pending_keys = PendingKeys(folder, once)
        self.recorder = Recorder(self.sender, self.losses, self.pending_keys, once, defer)
        self.uploads = Uploads(folder, once)
        self.monitor = Monitor(folder, once)
        self.connection: Connection | None = None
        self._sources: dict[int, per_core.Source] = {}
        self._collects: SharedFolder | None = None
        self._shown: list[list[str]] = []
        self._showing, self._collecting = threading.RLock(), threading.RLock()  # a signal handler may finish the run
        self._is_stuck = False
        self._labels: Labels | None = None
        self._logs_saved_at = time.monotonic()
        self._closed = threading.Event()
        self._ticker: Any = None

    def connect(self, connection: Connection) -> None:
        self.connection = connection
        self._labels = Labels(self._folder, connection.run) if connection.is_live else None
        # Not on the sender's thread: that one may be reading from a core that hangs.
        self._ticker = deadline.start(self._keep_ticking)

    def _keep_ticking(self) -> None:
        while not self._closed.wait(TICK):
            with self._once.trying("update the run in the background"):
                self.tick()

    def tick(self) -> None:
        self.show_failures()
        if time.monotonic() > self._logs_saved_at + LOG_PERIOD:
            self.save_logs()
        self._collect_in_turn()
        self.pending_keys.check(all_have_left=False)
        if (connection := self.connection) is not None:
            self.uploads.upload(connection, [])

    def call(self, what: str, work: Callable[[Any], object]) -> None:
        """Do ``work(run)`` if the run can be reached. A fault costs a warning."""
        if (connection := self.connection) is not None and connection.is_live and not connection.is_frozen:
            with self._once.trying(what):
                connection.call(functools.partial(work, connection.run))

    def exchange_labels(self) -> None:
        if self._labels is not None:
            with self._once.trying("share the run's name, tags and notes"):
                if self._labels.exchange():
                    self.call("send the run's name, tags and notes", wandb_run.send_labels)

    def show_failures(self) -> None:
        self.exchange_labels()
        with self._showing:
            if self.connection is not None and (found := failures.found(self._folder)) != self._shown:
                self._shown = found
                self.call("show the failure on the run", lambda run: report.show(run, found))
                self.exchange_labels()
                self.save_logs()

    def save_logs(self) -> None:
        self._logs_saved_at = time.monotonic()
        with self._once.trying("save the cores' logs"):
            if self.connection is not None and (found := logs.changed(self._folder.path, self.connection.handle.dir)):
                self.call("save the cores' logs", functools.partial(logs.save, found))

    def upload_checkpoints(self, final: bool) -> None:
        if (connection := self.connection) is not None:
            self.uploads.upload_all(connection, final)

    # Each core's own values

    def source(self, ordinal: int) -> per_core.Source:
        if ordinal not in self._sources:
            self._sources[ordinal] = per_core.Source(self._folder, ordinal)
            steps.listen(self._sources[ordinal])
        return self._sources[ordinal]

    def collect_from(self, folder: SharedFolder) -> None:
        self._collects = folder
        folder.post(per_core.COLLECTOR)
        self._collect_in_turn()  # an earlier process's rows come before ours, whose numbers start again

    def _collect_in_turn(self) -> None:
        """The launcher has the run open as well as the writer. Between them they would swap rows."""
        if self._collects is not None and not failures.run_only_elsewhere(self._collects):
            self.collect()

    def collect(self) -> None:
        if self._collects is not None and (connection := self.connection) is not None:

            def write(row: Row) -> None:
                self.sender.put(functools.partial(connection.add, row))

            with self._collecting:
                per_core.collect(self._collects, write)

    def collect_the_rest(self, ordinal: int, wait: bool) -> None:
        if self._collects is not None:
            if wait:
                per_core.wait_for_others(self._collects, ordinal)
            self.collect()
            self.flush()

    # Leaving

    def release(self, core: Core, has_failed: bool) -> None:
        """The calling core is done: give up whatever it still holds. Raises if its last graph fails on the device."""
        with self._once.trying("give the other loggers their last rows"):
            relay.of_this_core().deliver(wait=True)
        try:
            if not has_failed:  # the other cores hold the same, and will compute it too
                backlog.of_this_core().compute_the_rest()
        finally:
            backlog.of_this_core().abandon()
            if source := self._sources.get(core.ordinal):
                self.sender.flush()
                cause = "this rank does not share the writer's temporary folder, which per_core needs"
                self.losses.add(cause, source.take_back())

    def flush(self) -> None:
        """Return once wandb's service has every row that is ready, or at a deadline. Any thread may call it."""
        connection = self.connection
        self.recorder.flush()
        # The writer's sibling must not hurry our own rows: the row that they wait for may be on its way.
        if connection is not None and not self._closed.is_set() and not (cores.thread_core() or ALONE).ordinal:
            self.sender.put(connection.add_the_rest, rows=0)
        self._is_stuck = not self.sender.flush()
        if self._is_stuck:
            self._once("stuck", "wandb or the device has stopped answering, so the last rows may be lost.")
        if connection is not None:
            connection.acknowledge()

    def report_losses(self, is_last: bool = False) -> None:
        """Rows that are merely on their way count only if the sender is stuck, or this process is about to end."""
        self.losses.report(
            self.sender.waiting_rows if is_last or self._is_stuck else 0, self.recorder.held_rows * is_last
        )

    def close(self) -> None:
        """The last writes. After this the connection is the caller's to end."""
        try:
            self.upload_checkpoints(final=True)
            self.collect()
            self.flush()
            watchdog.wait_for_report(self._folder)
            self.show_failures()
            self.save_logs()
        finally:
            self.stop()
        self.report_losses(is_last=True)
        if lost := self.losses.of_all_processes():
            self.call("count the lost rows", lambda run: run.summary.update({losses.KEY: lost}))

    def stop(self) -> None:
        self._closed.set()
        self.sender.close()
        self.monitor.stop_all()
        self.forget_steps()
        if self._ticker is not None:
            deadline.wait(self._ticker, sender.DEADLINE)

    def forget_steps(self) -> None:
        self.monitor.forget()
        for source in self._sources.values():
            steps.forget(source)
