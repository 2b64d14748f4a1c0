"""Our own rows among the script's, judged by a model of how wandb numbers them."""

import random

import pytest
from harness import STEP

from lightning_wandb_xla.client.rows import MOST_WATCHED_KEYS, History, Row, RowKind


class Wandb:
    """A row whose ``step=`` is below the counter is dropped, and one above it commits the open row."""

    def __init__(self):
        self.rows, self.counter, self.lost = {}, 0, 0
        self.has_own_rows, self.not_in_summary = False, set()
        self.history = History(self.log, self.log_own, lambda: self.counter * self.has_own_rows, self.lose)

    def lose(self, cause, rows):
        self.lost += rows

    def log_own(self, data, not_in_summary):
        self.has_own_rows = True
        self.not_in_summary.update(not_in_summary)
        self.log(data, None, None)

    def log(self, data, step, commit):
        if step is not None and step < self.counter:
            return
        self.counter = self.counter if step is None else step
        self.rows.setdefault(self.counter, {}).update(data)
        self.counter += commit if commit is not None else step is None

    def series(self, key, axis=None):
        return [(row.get(axis) if axis else step, row[key]) for step, row in self.rows.items() if key in row]


def watched(step):
    return Row({"watch": step, STEP: step}, kind=RowKind.MERGE_INTO_NEXT)


@pytest.mark.parametrize("seed", range(20))
def test_our_rows_never_take_a_step_from_a_script_that_numbers_its_rows(seed):
    pick, run, expected, ours = random.Random(seed), Wandb(), [], 0
    freq, gap, commit = pick.choice([1, 2, 5]), pick.choice([1, 3, 7]), pick.choice([None, True])
    for step in range(40):
        if step % freq == 0:
            run.history.add(watched(step))
            ours += 1
        if step % gap == gap - 1:
            expected.append((len(expected), step))
            run.history.add(Row({"mine": step}, step=expected[-1][0], commit=commit))
            run.history.add(Row({"core": step, STEP: step}, kind=RowKind.SEPARATE))
    run.history.flush()
    assert run.series("mine") == expected and [value for _, value in run.series("core")] == [v for _, v in expected]
    assert ours - 1 <= len(run.series("watch")) + run.lost <= ours  # the last may join a row that is still open


def test_watch_joins_the_row_of_its_step_and_else_has_its_own():
    run = Wandb()
    for step in range(6):
        if step % 2:
            run.history.add(watched(step))
        if step % 3 == 2:
            run.history.add(Row({"loss": step, STEP: step}))
    assert run.series("watch", STEP) == [(1, 1), (3, 3), (5, 5)] and run.series("loss") == [(1, 2), (3, 5)]


def test_separate_rows_go_on_once_a_script_has_stopped_numbering():
    run = Wandb()
    run.history.add(Row({"baseline": 0}, step=0))
    for step in range(30):
        run.history.add(Row({"loss": step, STEP: step}))
        run.history.add(Row({"core": step, STEP: step}, kind=RowKind.SEPARATE))
    assert run.series("core", STEP) == run.series("loss", STEP) and len(run.series("core")) == 30


def test_our_own_rows_do_not_move_the_axis_of_a_direct_row():
    run = Wandb()
    for row in (Row({STEP: 9}), Row({STEP: 7, "late": 1}, kind=RowKind.SEPARATE), Row({"direct": 1})):
        run.history.add(row)
    assert run.series("direct", STEP) == [(9, 1)]


@pytest.mark.parametrize("commit", [None, True, False])
def test_a_row_whose_step_ours_have_taken_gets_the_next_free_one(commit):
    run = Wandb()
    for step in range(10):
        run.history.add(Row({"loss": step, STEP: step}))
        run.history.add(Row({"core": step, STEP: step}, kind=RowKind.SEPARATE))
    for step in (10, 11, 21, 40):
        run.history.add(Row({"score": step}, step=step, commit=commit))
        run.history.add(Row({"beside": step}, step=step + bool(commit), commit=False))
    assert [value for _, value in run.series("score")] == [10, 11, 21, 40] and run.series("score")[-1] == (40, 40)
    assert commit or run.series("beside") == run.series("score")


def test_without_rows_of_ours_an_earlier_step_is_dropped_as_wandb_does():
    run = Wandb()
    for step in (5, 3):
        run.history.add(Row({"score": step}, step=step))
    assert run.series("score") == [(5, 5)]


@pytest.mark.parametrize("numbered", [False, True])
def test_more_watched_values_than_fit_get_rows_of_their_own_or_count_as_lost(numbered):
    run, values = Wandb(), dict.fromkeys(map(str, range(2 * MOST_WATCHED_KEYS)))
    for step in range(2):
        run.history.add(Row(values | {STEP: step}, kind=RowKind.MERGE_INTO_NEXT))
        run.history.add(Row({"loss": step, STEP: step}, step=step if numbered else None))
    assert run.series("loss", STEP) == [(0, 0), (1, 1)] and max(map(len, run.rows.values())) <= MOST_WATCHED_KEYS
    assert len(set().union(*run.rows.values()) - run.not_in_summary) <= MOST_WATCHED_KEYS
    kept = [{key for row in run.rows.values() if row[STEP] == step for key in row} >= values.keys() for step in (0, 1)]
    assert (kept, run.lost > 0) == ([not numbered] * 2, numbered)
