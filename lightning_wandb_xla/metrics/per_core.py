"""Carries each core's own values to the one process on its host that writes them.

They travel as notes on the board, so a core never waits for another, and no collective is added. Guaranteed: one core's
rows stay in order, and the backlog is bounded. Not guaranteed: that the cores' values for one step share a row.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

from lightning_wandb_xla.run import failures
from lightning_wandb_xla.run.board import Board
from lightning_wandb_xla.run.rows import STEP, Row
from lightning_wandb_xla.upstream import xla

BACKLOG = 10_000
#: How long the host's writing process waits for the other cores' last rows.
DEADLINE = 10.0
_NOT_PER_CORE = (STEP, "epoch", "_timestamp")


class Sender:
    """One core's end."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._numbers = itertools.count()
        self._last_step_end: float | None = None
        self._step_times: list[float] = [0.0, 0]  # total and count since the last row

    def stepped(self) -> None:
        now = time.perf_counter()
        if self._last_step_end is not None:
            self._step_times = [self._step_times[0] + now - self._last_step_end, self._step_times[1] + 1]
        self._last_step_end = now

    def vitals(self) -> dict[str, Any]:
        (total, count), self._step_times = self._step_times, [0.0, 0]
        vitals: dict[str, Any] = {"step_time": total / count} if count else {}
        return {**vitals, "xla_compiles": xla.compile_count()} if xla.runtime() else vitals

    def send(self, board: Board, data: dict[str, Any]) -> None:
        row = {
            key if key in _NOT_PER_CORE else f"per_core/{key}/{self._ordinal}": value
            for key, value in data.items()
            if isinstance(value, int | float) and key != "epoch"
        }
        number = next(self._numbers)
        if board.has(self._name(number - BACKLOG)) or not board.post(self._name(number), row):
            raise OSError("no process on this host is taking the per_core values")

    def _name(self, number: int) -> str:
        return f"row-{number:012d}-{self._ordinal}"


def collect(board: Board, write: Callable[[Row], None]) -> None:
    """Take what has been posted. The cores' nth rows become one if they are for the same step."""
    with board.lock:
        notes = board.read_all("row-")
        board.remove(*notes)
        rows: dict[tuple[str, Any], dict[str, Any]] = {}
        for name, data in notes.items():
            rows.setdefault((name.split("-")[1], data.get(STEP)), {}).update(data)
        for data in rows.values():
            write(Row(data, kind="aside"))


def wait_for_others(board: Board, ordinal: int | None) -> None:
    deadline = time.monotonic() + DEADLINE
    while set(failures.running(board)) - {ordinal} and not failures.found(board) and time.monotonic() < deadline:
        time.sleep(0.02)
