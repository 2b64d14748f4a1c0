"""Rows, and the order in which they enter a run's history."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

#: The x-axis, as in the stock logger.
STEP = "trainer/global_step"
#: Values that cannot change, and that wandb takes as they are.
PLAIN = frozenset((float, int, bool, str, type(None)))
_MAX_PARKED = 10_000


@dataclass(slots=True)
class Row:
    """``main`` is the user's. ``aside`` is ours, and has its own step. ``rider`` is ours, and joins the next main."""

    data: dict[str, Any]
    step: int | None = None
    commit: bool | None = None
    kind: Literal["main", "aside", "rider"] = "main"


class History:
    """Fits our own rows between the user's without changing those. For one thread's use."""

    def __init__(self, write: Callable[[dict[str, Any], int | None, bool | None], None]) -> None:
        self._write = write
        self._open = False  # the user has begun a row, by `commit=False` or `step=`
        self._parked: collections.deque[Row] = collections.deque()
        self._rider: dict[str, Any] = {}
        self._step: int | None = None
        self._axis_moved = False

    def add(self, row: Row) -> None:
        if row.kind == "rider":
            if self._rider.keys() & row.data.keys() - {"_timestamp"}:
                self._send_rider()
            self._rider.update(row.data)
        elif row.kind == "aside":
            if len(self._parked) >= _MAX_PARKED:
                raise OverflowError("a row begun with commit=False or step= was never committed")
            self._parked.append(row)
        else:
            self._add_main(row)
        if not self._open:
            self._send_parked()

    def flush(self) -> None:
        self._send_rider()
        self._send_parked()

    def _add_main(self, row: Row) -> None:
        data, self._rider = {**self._rider, **row.data} if self._rider else row.data, {}
        if STEP in data:
            self._step = data[STEP]
        elif self._axis_moved and self._step is not None:
            data[STEP] = self._step  # wandb would fill in the step of our last row
        self._axis_moved = False
        self._open = row.commit is False or (row.commit is None and row.step is not None)
        self._write(data, row.step, row.commit)

    def _send_rider(self) -> None:
        if self._rider:
            rider, self._rider = self._rider, {}
            self._write(rider, None, False if self._open else None)

    def _send_parked(self) -> None:
        while self._parked:
            row = self._parked.popleft()
            self._axis_moved |= STEP in row.data and row.data[STEP] != self._step
            self._write(row.data, None, None)
