"""The way from this process's cores to the run that it has open. It is all that a feature sees of its logger."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.ledger import Ledger
from lightning_wandb_xla.metrics.pending_keys import PendingKeys
from lightning_wandb_xla.metrics.recorder import Recorder
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.labels import Labels
from lightning_wandb_xla.run.losses import Losses
from lightning_wandb_xla.run.plan import Plan
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.run.sender import Sender
from lightning_wandb_xla.upstream import wandb_run


class Owner(Protocol):
    #: Names the logger in all of a job's processes.
    key: str
    plan: Plan
    folder: SharedFolder
    once: Once
    ledger: Ledger
    #: Not empty while a stage or a write is in progress.
    uses: set[object]

    def core(self) -> Core | None: ...

    def is_current(self) -> bool:
        """Whether ``wandb.run`` stands for this logger in the calling thread."""


class Channel:
    """A forked child gets a new one, and so does a run that is opened again."""

    def __init__(self, owner: Owner) -> None:
        self.owner, self.folder, self.once = owner, owner.folder, owner.once
        self.losses = Losses(self.folder)
        self.sender = Sender(self.losses.add)
        self.pending_keys = PendingKeys(self.folder, self.once)
        self.recorder = Recorder(self.sender, self.losses, self.pending_keys, self.once)
        #: The job's run. A host that cannot reach it may have a *companion*, a run for that host's own values.
        self.connection: Connection | None = None
        self.is_companion = False
        self.labels: Labels | None = None
        self._is_stuck = False

    @property
    def knows_all_hosts(self) -> bool:
        """Whether this host's folder has word of every core of the job."""
        return not self.folder.has(notes.OTHER_HOSTS) or (self.folder.has(notes.LINKED) and not self.is_companion)

    @property
    def sends_alerts(self) -> bool:
        """False for a host whose findings reach the main run, which sends one alert for all."""
        return not (self.is_companion and self.folder.has(notes.LINKED))

    def connect(self, connection: Connection, is_companion: bool = False) -> None:
        self.connection, self.is_companion = connection, is_companion
        self.labels = Labels(self.folder, connection.run) if connection.is_live else None

    def is_written_by(self, core: Core) -> bool:
        """Whether this core writes to the open run. Its sibling thread shares the channel, and does not."""
        return self.connection is not None and (core.local if self.is_companion else core.ordinal) == 0

    def send(self, row: Row) -> None:
        """Add a row of plain values to the open run."""
        if (connection := self.connection) is not None:
            self.sender.put(functools.partial(connection.add, row))

    def call(self, what: str, work: Callable[[Any], object]) -> None:
        """Do ``work(run)`` if the run can be reached. A fault costs a warning: "Could not <what>"."""
        if (connection := self.connection) is not None and connection.is_live and not connection.is_frozen:
            with self.once.trying(what):
                connection.call(functools.partial(work, connection.run))

    def share_labels(self) -> None:
        """Agree on the run's name, tags and notes with the other processes that have it open."""
        if self.labels is not None and self.labels.exchange():
            self.call("send the run's name, tags and notes", wandb_run.send_labels)

    def flush(self) -> None:
        """Return once wandb's service has every row that is ready, or at a deadline. Any thread may call it."""
        connection = self.connection
        self.recorder.flush()
        # The writer's sibling must not hurry our own rows: the row that they wait for may be on its way.
        if connection is not None and cores.thread_ordinal() == 0:
            self.sender.put(connection.add_waiting_rows, rows=0)
        self._is_stuck = not self.sender.flush()
        if self._is_stuck:
            self.once("stuck", "wandb or the device has stopped answering, so the last rows may be lost.")
        if connection is not None:
            connection.acknowledge()

    def report_losses(self, is_last: bool = False) -> None:
        """Say how many rows are lost. Those on their way count if the sender is stuck, or the process is ending."""
        waiting = self.sender.waiting_rows if is_last or self._is_stuck else 0
        self.losses.report(waiting, self.recorder.held_rows if is_last else 0)
