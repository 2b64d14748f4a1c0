"""Carries each core's own values to the one process on its host that writes them.

They travel as notes in the shared folder, so a core never waits for another, and no collective is added. Guaranteed:
one core's rows stay in order, and the backlog is bounded. Not guaranteed: that the cores' values for one step share a
row.
"""

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import failures
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.run.rows import STEP, Row, RowKind
from lightning_wandb_xla.upstream import xla

BACKLOG = 10_000
#: How long the host's writing process waits for the other cores' last rows.
DEADLINE = 10.0
#: The note of the process that collects. A core that cannot see it does not share that process's temporary folder.
COLLECTOR = "collector"
_NOT_PER_CORE = (STEP, "epoch", "_timestamp")


class Source:
    """One core's end. It listens to optimizer steps, to time them."""

    def __init__(self, folder: SharedFolder, ordinal: int) -> None:
        self._folder, self._ordinal, self._thread_core = folder, ordinal, cores.thread_ordinal()
        self._numbers = itertools.count()
        self._last_step_end: float | None = None
        self._step_times: list[float] = [0.0, 0]  # total and count since the last row

    def wants(self, optimizer: Optimizer) -> bool:
        return cores.thread_ordinal() == self._thread_core

    def before_step(self, optimizer: Optimizer) -> None:
        pass

    def after_step(self, optimizer: Optimizer) -> None:
        now = time.perf_counter()
        if self._last_step_end is not None:
            self._step_times = [self._step_times[0] + now - self._last_step_end, self._step_times[1] + 1]
        self._last_step_end = now

    def vitals(self) -> dict[str, Any]:
        (total, count), self._step_times = self._step_times, [0.0, 0]
        vitals: dict[str, Any] = {"step_time": total / count} if count else {}
        return {**vitals, "xla_compiles": xla.compile_count()} if xla.runtime() else vitals

    def send(self, data: dict[str, Any]) -> None:
        row = {
            key if key in _NOT_PER_CORE else f"per_core/{key}/{self._ordinal}": value
            for key, value in data.items()
            if isinstance(value, int | float) and key != "epoch"
        }
        number = next(self._numbers)
        if self._folder.has(self._name(number - BACKLOG)) or not self._folder.post(self._name(number), row, keep=False):
            raise OSError("no process on this host is taking the per_core values")

    def take_back(self) -> int:
        """Remove the rows that no one will ever collect, and count them."""
        if self._folder.has(COLLECTOR):
            return 0
        mine = [name for name in self._folder.read_all("row-") if name.endswith(f"-{self._ordinal}")]
        self._folder.remove(*mine)
        return len(mine)

    def _name(self, number: int) -> str:
        """A plain child of the writer has its ordinal too."""
        return f"row-{number:012d}-{os.getpid()}-{self._ordinal}"


def collect(folder: SharedFolder, write: Callable[[Row], None]) -> None:
    """Take what has been posted. The cores' nth rows become one if they are for the same step."""
    rows: dict[tuple[str, Any, int], dict[str, Any]] = {}
    seen: Counter[tuple[str, str]] = Counter()  # two processes of one ordinal have the same keys, so never share a row
    for name, data in folder.take_all("row-").items():
        _, number, _, ordinal = name.split("-")
        seen[number, ordinal] += 1
        rows.setdefault((number, data.get(STEP), seen[number, ordinal]), {}).update(data)
    for data in rows.values():
        write(Row(data, kind=RowKind.SEPARATE))


def wait_for_others(folder: SharedFolder, ordinal: int | None) -> None:
    deadline.poll(lambda: not set(failures.running(folder)) - {ordinal} or failures.found(folder), DEADLINE)
