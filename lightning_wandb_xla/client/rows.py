"""Rows, and the order in which they enter a run's history."""

import collections
import enum
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, SupportsIndex

#: The key under which the stock logger puts the step: the run's x-axis.
STEP_KEY = "trainer/global_step"
#: Values that cannot change, and that wandb takes as they are.
PLAIN = frozenset((float, int, bool, str, type(None)))
_MOST_SEPARATE, _MOST_MERGING = 10_000, 20
#: A script that has passed ``step=`` is taken to have stopped once it has committed this many rows without.
_UNNUMBERED_ROWS = 20
_OVERWRITTEN = "the script passes step= or commit=False to wandb.log, and commits less often than watch logs"
_NO_STEP = "watch has too many tensors for one row, and the script's step= or commit=False leaves no step for more"
#: wandb drops a row or a summary of over 10 MB. So many of ``watch``'s keys take up to 8 MB, and further rows 2 MB.
MOST_WATCHED_KEYS, _KEYS_A_ROW = 10_500, 3000
_SHARED_KEYS = {STEP_KEY, "_timestamp"}


#: A row's values by key. They are as the script gave them until they have been made plain.
Values = dict[str, Any]


class RowKind(enum.Enum):
    USER = "the script's own"
    SEPARATE = "ours, and written by itself where that is safe"
    MERGE_INTO_NEXT = "ours, and a part of the script's next row if that is for the same step"


@dataclass(slots=True)
class Row:
    """The values of one call of ``log``."""

    data: Values
    step: int | None = None
    commit: bool | None = None
    kind: RowKind = RowKind.USER
    #: With ``per_core`` or ``health``, the calling rank's own values.
    own: Values | None = None
    #: Gets the values once they are plain, on whichever rank has set it, and in any thread.
    on_read: Callable[[Values], None] | None = None
    #: Records a plugin's own row after this one. Within ``on_row``, an error of the device would become a warning.
    record_next: Callable[[], None] | None = None

    @classmethod
    def of_user(cls, data: Mapping[str, object], step: SupportsIndex | None, commit: bool | None) -> "Row":
        """Make one from the arguments of ``run.log``."""
        if not isinstance(data, Mapping):
            raise TypeError("wandb.log must be passed a dictionary")
        return cls(dict(data), None if step is None else operator.index(step), commit)


class History:
    """Fits our own rows between the user's without changing those. For one thread's use.

    Each row that is committed takes the next ``_step``, and wandb drops a row whose ``step=`` has been taken. So while
    the script numbers its rows, ``watch`` only adds to them, as wandb's own does, and our separate rows wait. If ours
    have taken a step before the script asks for it, its row gets the next free one.

    ``write_own`` commits a row of ours, and keeps some of its keys out of the summary.
    """

    def __init__(
        self,
        write: Callable[[Values, int | None, bool | None], None],
        write_own: Callable[[Values, Collection[str]], None],
        first_free_step: Callable[[], int],
        lose: Callable[[str, int], None],
    ) -> None:
        self._write, self._write_own, self._first_free_step, self._lose = write, write_own, first_free_step, lose
        #: The keys of ``watch`` that may join the script's rows and the summary.
        self._watched_keys = set(_SHARED_KEYS)
        #: What the script gave as ``step=`` for the row that is open.
        self._open_step: int | None = None
        self._separate: collections.deque[Values] = collections.deque()
        self._merging: collections.deque[Values] = collections.deque()
        self._is_open = False  # the script has begun a row, by `commit=False` or `step=`
        self._has_user_rows = False
        self._numbered_for = 0  # this many more rows without `step=`, and ours may take steps again
        self._user_axis: int | None = None
        self._has_axis_moved = False

    def add(self, row: Row) -> None:
        if row.kind is RowKind.USER:
            self._add_users(row)
        elif row.kind is RowKind.SEPARATE:
            if len(self._separate) >= _MOST_SEPARATE:
                raise OverflowError(
                    "a script that passes step= or commit=False to wandb.log leaves no step for per_core"
                )
            self._separate.append(row.data)
        elif self._merging and fit_together(self._merging[-1], row.data):
            self._merging[-1].update(row.data)
        else:
            self._merging.append(row.data)
        if not self._separate and not self._merging:
            return
        if self._may_take_steps():
            self._write_alone(self._separate)
            # Until its first row, we cannot tell whether the script will number them.
            self._write_alone(self._merging, keep=1 if self._has_user_rows else _MOST_MERGING)
        elif len(self._merging) > _MOST_MERGING:
            self._merging.popleft()
            self._lose(_OVERWRITTEN, 1)

    def flush(self) -> None:
        """Write our rows that were waiting for the script's next."""
        if self._numbered_for and self._merging:
            self._write_with(self._take_merging(), Row({}, commit=False))
        self._write_alone(self._merging)
        self._write_alone(self._separate)

    def _may_take_steps(self) -> bool:
        return not self._is_open and not self._numbered_for

    def _add_users(self, row: Row) -> None:
        data, self._has_user_rows = row.data, True
        if row.step is not None:
            self._numbered_for = _UNNUMBERED_ROWS
        if self._merging and self._may_take_steps():
            is_same_step = STEP_KEY not in self._merging[-1] or self._merging[-1][STEP_KEY] == data.get(STEP_KEY)
            self._write_alone(self._merging, keep=int(is_same_step))
        if STEP_KEY in data:
            self._user_axis = data[STEP_KEY]
        ours = self._take_merging()
        if self._has_axis_moved and self._user_axis is not None:
            ours.setdefault(STEP_KEY, self._user_axis)  # wandb would fill in the step of our last row
        self._has_axis_moved = False
        asked = row.step
        if asked is not None:
            free = self._first_free_step()
            row.step = max(asked, free + (free > 0 and self._open_step not in (None, asked)))
        self._is_open = row.commit is False or (row.commit is None and asked is not None)
        if asked is not None or not self._is_open:
            self._open_step = asked if self._is_open else None
        if asked is None and not self._is_open:
            self._numbered_for = max(0, self._numbered_for - 1)
        if ours:
            return self._write_with(ours, row)
        self._write(data, row.step, row.commit)

    def _take_merging(self) -> Values:
        """Return our rows that wait to join the script's, as one. Of several with the same keys, the last stands."""
        ours: Values = {}
        while self._merging:
            if _share_values(ours, self._merging[0]):
                self._lose(_OVERWRITTEN, 1)
            ours.update(self._merging.popleft())
        return ours

    def _write_with(self, watched: Values, row: Row) -> None:
        """Write a row with as many of ``watch``'s values as fit, and then rows of their own with the rest."""
        new = [key for key in watched if key not in self._watched_keys]
        self._watched_keys.update(new[: MOST_WATCHED_KEYS - len(self._watched_keys)])
        rest = [key for key in watched if key not in self._watched_keys]
        data = {key: watched[key] for key in watched if key in self._watched_keys} | row.data
        if row.kind is RowKind.USER:
            self._write(data, row.step, row.commit)
        else:
            self._write_own(data, ())
        for first in range(0, len(rest), _KEYS_A_ROW):
            keys = rest[first : first + _KEYS_A_ROW]
            if row.kind is RowKind.USER and not self._may_take_steps():
                self._lose(_NO_STEP, 1)
            else:
                shared = {key: data[key] for key in _SHARED_KEYS & data.keys()}
                self._write_own({key: watched[key] for key in keys} | shared, keys)

    def _write_alone(self, rows: collections.deque[Values], keep: int = 0) -> None:
        """Write all but the last ``keep`` as rows of their own."""
        while len(rows) > keep:
            data = rows.popleft()
            self._has_axis_moved |= STEP_KEY in data and data[STEP_KEY] != self._user_axis
            self._open_step = None
            if rows is self._merging:
                self._write_with(data, Row({}, kind=RowKind.SEPARATE))
            else:
                self._write_own(data, ())


def _share_values(first: Values, second: Values) -> bool:
    return bool(first.keys() & second.keys() - _SHARED_KEYS)


def fit_together(first: Values, second: Values) -> bool:
    return first.get(STEP_KEY) == second.get(STEP_KEY) and not _share_values(first, second)
