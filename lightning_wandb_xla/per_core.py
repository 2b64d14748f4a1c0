"""``per_core``: carries each core's own values to the one process on its host that writes them.

They travel as notes in the shared folder, so a core never waits for another, and no collective is added. Guaranteed:
one core's rows stay in order, and the backlog is bounded. Not guaranteed: that the cores' values for one step share a
row.
"""

import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_wandb_xla import deadline
from lightning_wandb_xla.features.base import Feature
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.job import failures, notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.metrics import steps
from lightning_wandb_xla.metrics.values import Sink
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.rows import Row, RowKind
from lightning_wandb_xla.upstream import xla, xla_counters
from lightning_wandb_xla.upstream.lightning_metrics import step_key

BACKLOG = 10_000
#: How long the host's writing process waits for the other cores' last rows.
DEADLINE = 10.0


class PerCore(Feature):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._outboxes: dict[int, Outbox] = {}
        self._collecting = threading.RLock()

    def on_row(self, row: Row, core: Core) -> tuple[Row, Sink] | None:
        if row.own is None:
            return None
        if core.ordinal not in self._outboxes:
            self._outboxes[core.ordinal] = Outbox(self.channel.folder, core.ordinal)
            steps.listen(self._outboxes[core.ordinal])
        outbox = self._outboxes[core.ordinal]
        return outbox.row_of(row.own), outbox

    def on_open(self) -> None:
        self.channel.folder.post(notes.COLLECTOR)
        self.on_tick()  # an earlier process's rows come before ours, whose numbers start again

    def on_tick(self) -> None:
        """Collect the rows, unless the writer runs elsewhere. If the launcher collected too, they would swap rows."""
        if not failures.run_only_elsewhere(self.channel.folder):
            self.before_last_flush()

    def on_core_end(self, core: Core, error: BaseException | None) -> None:
        channel = self.channel
        if outbox := self._outboxes.get(core.ordinal):
            channel.sender.flush()
            cause = "this rank does not share the writer's temporary folder, which per_core needs"
            channel.losses.add(cause, outbox.take_back())
        if channel.is_written_by(core):
            if not failures.is_failure(error):
                deadline.poll(lambda: self._have_others_left(core), DEADLINE)
            self.before_last_flush()

    def _have_others_left(self, core: Core) -> bool:
        return set(failures.running(self.channel.folder)) <= {core.ordinal} or failures.has_ended_early(
            self.channel.folder
        )

    def before_last_flush(self) -> None:
        if self.channel.connection is not None:
            with self._collecting:
                collect(self.channel.folder, self.channel.send)

    def close(self) -> None:
        for outbox in self._outboxes.values():
            steps.forget(outbox)

    on_fork = close


class Outbox:
    """Posts one core's rows. It listens to optimizer steps, to time them."""

    def __init__(self, folder: SharedFolder, ordinal: int) -> None:
        self._folder, self._ordinal, self._thread_core = folder, ordinal, cores.thread_ordinal()
        self._numbers = itertools.count()
        self._last_step_end: float | None = None
        self._step_seconds, self._step_count = 0.0, 0  # since the last row

    def wants(self, optimizer: Optimizer) -> bool:
        return cores.thread_ordinal() == self._thread_core

    def before_step(self, optimizer: Optimizer) -> None:
        pass

    def after_step(self, optimizer: Optimizer) -> None:
        now = time.perf_counter()
        if self._last_step_end is not None:
            self._step_seconds += now - self._last_step_end
            self._step_count += 1
        self._last_step_end = now

    def row_of(self, own: dict[str, Any]) -> Row:
        """Return the scalars among these values under this core's keys, with its step time and its compiles."""
        data = {key: value for key, value in own.items() if _is_scalar(value) and key != "epoch"}
        if self._step_count:
            data["step_time"] = self._step_seconds / self._step_count
        self._step_seconds, self._step_count = 0.0, 0
        if xla.runtime():
            data["xla_compiles"] = xla_counters.compiles()
        shared = (step_key(), "_timestamp")
        return Row({key if key in shared else f"per_core/{key}/{self._ordinal}": value for key, value in data.items()})

    def freeze(self, key: str, value: Any) -> dict[str, Any]:
        return {}

    def refuse(self, key: object, error: object) -> None:
        """Say nothing: the writer warns of the same value in the main row."""

    def add(self, row: Row) -> None:
        number = next(self._numbers)
        is_full = self._folder.has(self._name(number - BACKLOG))
        if is_full or not self._folder.post(self._name(number), row.data, keep=False):
            raise OSError("no process on this host is taking the per_core values")

    def take_back(self) -> int:
        """Remove the rows that no one will ever collect, and count them."""
        if self._folder.has(notes.COLLECTOR):
            return 0
        mine = [name for name in self._folder.read_all(notes.CORE_ROW.each) if name.endswith(f"-{self._ordinal}")]
        self._folder.remove(*mine)
        return len(mine)

    def _name(self, number: int) -> str:
        """Return a row's note. It has the process id, since a plain child of the writer has its ordinal too."""
        return notes.CORE_ROW.of(f"{number:012d}", os.getpid(), self._ordinal)


def _is_scalar(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()


def collect(folder: SharedFolder, write: Callable[[Row], None]) -> None:
    """Take what has been posted. The cores' nth rows become one if they are for the same step."""
    rows: dict[tuple[str, Any, int], dict[str, Any]] = {}
    seen: Counter[tuple[str, str]] = Counter()  # two processes of one ordinal have the same keys, so never share a row
    for name, data in folder.take_all(notes.CORE_ROW.each).items():
        _, number, _, ordinal = name.split("-")
        seen[number, ordinal] += 1
        rows.setdefault((number, data.get(step_key()), seen[number, ordinal]), {}).update(data)
    for data in rows.values():
        write(Row(data, kind=RowKind.SEPARATE))
