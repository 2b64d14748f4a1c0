"""``per_core``: carries each rank's own values to the one process on its host that writes them.

They travel as files in the shared folder, so a rank never waits for another, and no collective is added. Guaranteed:
one rank's rows stay in order, and the backlog is bounded. Not guaranteed: that the ranks' values for one step share a
row.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.optim import Optimizer

from lightning_wandb_xla import loop
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.rows import STEP_KEY, Row, RowKind, Values, fit_together
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.rank import Rank, thread_key
from lightning_wandb_xla.session.plugins import Plugin
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.util import threads, xla
from lightning_wandb_xla.util.timeouts import timeouts

_MOST_WAITING = 10_000
_NOT_SHARED = "this rank does not share the writer's temporary folder, which per_core needs"


class PerCore(Plugin):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._job = session.job
        self._outboxes: dict[int, Outbox] = {}
        self._collecting = threads.new_lock()

    def on_row(self, row: Row, rank: Rank) -> None:
        if row.own is None:
            return
        outbox = self._outboxes.get(rank.global_rank) or Outbox(self._job.folder, rank.global_rank)
        self._outboxes[rank.global_rank] = outbox
        row.record_next = functools.partial(self.session.recorder.record, outbox.make_row(row.own), outbox)

    def on_tick(self, client: RunClient | None) -> None:
        """Collect the rows, unless the ranks run elsewhere. If the main process collected too, they would swap rows."""
        pids = [status.pid for status in self._job.running()]
        if not pids or os.getpid() in pids:
            self._collect()

    @contextlib.contextmanager
    def on_rank(self, rank: Rank) -> Iterator[None]:
        session, job = self.session, self._job

        def have_others_left() -> bool:
            return all(status.rank == rank for status in job.running()) or job.outcome().has_ended_early

        self._collect()  # an earlier process's rows come before ours, whose numbers start again
        yield
        session.sender.flush()
        if not session.is_active:  # another thread is ending the run, as on SIGTERM, and has no time to wait
            return
        if session.writes_for_host(rank):
            threads.poll(have_others_left, timeouts.per_core)
            self._collect()
        elif not (job.main_run.is_on_this_host() or job.host_run.is_on_this_host()):
            session.lost_rows.add(_NOT_SHARED, len(list(_take(job.folder))))

    def on_finish(self, client: RunClient | None) -> None:
        for outbox in self._outboxes.values():
            loop.forget(outbox)
        self._collect()

    def _collect(self) -> None:
        client = self.session.host_client
        if client:
            with self._collecting:
                collect(self._job.folder, client.send)


class Outbox(loop.StepTimer):
    """Times one rank's steps, and is the sink that puts its rows into the shared folder."""

    def __init__(self, folder: SharedFolder, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._thread_key = thread_key()
        self._numbers = itertools.count()
        loop.listen(self)

    def wants(self, optimizer: Optimizer) -> bool:
        return thread_key() == self._thread_key

    def make_row(self, own: Values) -> Row:
        """Return the scalars among these values under this rank's keys, with its step time and its compiles."""
        data = {key: value for key, value in own.items() if _is_scalar(value) and key != "epoch"}
        if self.timed_steps:
            data["step_time"] = self.take_step_time()
        if xla.is_running():
            from lightning_wandb_xla.xla import counters

            data["xla_compiles"] = counters.compiles()
        shared = {key: data.pop(key) for key in (STEP_KEY, "_timestamp") if key in data}
        return Row({f"per_core/{key}/{self._rank}": value for key, value in data.items()} | shared)

    def serialize(self, key: str, value: object, is_media: bool) -> Values:
        return {}

    def refuse(self, key: object, error: object) -> None:
        """Say nothing: the writer warns of the same value in the main row."""

    def add(self, row: Row) -> None:
        number = next(self._numbers)
        is_full = self._folder.read(self._name(number - _MOST_WAITING))
        if is_full or not self._folder.write(self._name(number), row.data, remember=False):
            raise OSError("no process on this host is taking the per_core values")

    def _name(self, number: int) -> str:
        """Return a row's file. It has the process id, since a plain child of the writer has its rank too."""
        return f"row-{number:012d}-{os.getpid()}-{self._rank}"


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def _take(folder: SharedFolder) -> Iterator[Values]:
    """Remove and yield each row. Of several processes that try at once, one gets it."""
    for name, data in folder.read_all("row-").items():
        with contextlib.suppress(OSError):
            os.unlink(folder.path / name)
            yield data


def collect(folder: SharedFolder, write: Callable[[Row], None]) -> None:
    """Write the rows that wait in the folder. The ranks' nth rows come together, and become one where they fit."""
    rows: list[Values] = []
    for data in _take(folder):
        if rows and fit_together(rows[-1], data):
            rows[-1].update(data)
        else:
            rows.append(data)
    for data in rows:
        write(Row(data, kind=RowKind.SEPARATE))
