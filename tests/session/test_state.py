"""Seeded random sequences: of events on the table alone, and of calls on a logger with the real service."""

import contextlib
import copy
import pickle
import random
import threading

import pytest

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.ranks.cores import ONLY_CORE
from lightning_wandb_xla.run import sender
from lightning_wandb_xla.session import closer, stages, state
from lightning_wandb_xla.session.state import Ender, Event, Phase, State
from lightning_wandb_xla.testing import read_runs, reader
from lightning_wandb_xla.upstream import wandb_run

NEWS = (Event.OPENED, Event.ADOPTED, Event.LEARNED)


def test_every_event_has_a_row():
    assert set(state.TABLE) == set(Event)


@pytest.mark.parametrize(
    ("before", "event"),
    [
        (State(Phase.OPEN, Ender.ANOTHER_PROCESS), Event.END_BEGAN),
        (State(Phase.ENDING, Ender.THIS_PROCESS), Event.END_BEGAN),
        (State(Phase.OPEN, Ender.THIS_PROCESS), Event.ENDED),
        (State(Phase.FINISHED), Event.REOPENED),
        (State(Phase.OPEN), Event.ADOPTED),
    ],
)
def test_an_impossible_transition_raises(before, event):
    with pytest.raises(AssertionError, match=f"{event.name} cannot follow"):
        state.after(before, event)


def test_every_sequence_of_events_keeps_the_rules():
    taken = set()
    for seed in range(1000):
        seeded, now, is_ended = random.Random(seed), State(), False
        for event in seeded.choices(list(Event), k=60):
            before = now
            if event is Event.END_WITHDRAWN and not now.handle:  # only an open run is ever set aside
                continue
            try:
                now = state.after(before, event, **({"handle": "handle"} if event in NEWS else {}))
            except AssertionError:
                continue
            taken.add((before.phase, event))
            if event is Event.END_BEGAN:  # only by its ender, and once for each time that it was opened
                assert before.ender is not Ender.ANOTHER_PROCESS and not is_ended or before.phase is Phase.SET_ASIDE
            is_ended = event is Event.END_BEGAN or (is_ended and event not in (Event.REOPENED, Event.END_WITHDRAWN))
            assert not (is_ended and now.phase in (Phase.NOT_CREATED, Phase.OPEN))
            assert before.phase is not Phase.FINISHED or now.phase is Phase.FINISHED
            assert now.phase is not Phase.OPEN or now.handle
            # A second run is created only to continue the first, or by a process that is a job of its own.
            assert now.handle or not before.handle or event in (Event.REOPENED, Event.SPLIT_OFF)
            assert event is not Event.FORKED or not now.ends_here
    assert taken == {(phase, event) for event, (phases, _) in state.TABLE.items() for phase in phases}


@pytest.mark.parametrize(
    ("asked", "has_failed", "code"), [(None, False, 0), (None, True, 1), (0, True, 0), (3, False, 3)]
)
def test_the_exit_code(asked, has_failed, code):
    assert state.exit_code(asked, has_failed) == code
    assert state.exit_code(asked, has_failed, is_cut_short=True) == (code if has_failed or asked else 143)


@pytest.mark.swallows
@pytest.mark.filterwarnings("ignore::lightning_wandb_xla.notices.LoggingWarning")
@pytest.mark.parametrize("seed", range(8))
def test_every_sequence_of_calls_gives_one_run_and_accounts_for_each_row(here, monkeypatch, seed):
    seeded, logged, log = random.Random(seed), [], wandb_run.log
    monkeypatch.setattr(wandb_run, "log", lambda run, row, *rest: log(run, row, *rest) if "bad" not in row else 1 / 0)
    monkeypatch.setattr(sender, "LIMIT", 4)
    logger = XlaSafeWandbLogger(eager=seed % 2 == 0, settings={"silent": True})
    context, has_failed = logger._session._context, False

    def row(through=logger, key="good"):
        logged.append(key)
        through.log_metrics({key: len(logged)}, len(logged))

    def in_a_thread():
        (thread := threading.Thread(target=row)).start()
        thread.join()

    def while_stuck():
        row()
        context.channel.sender.put((gate := threading.Event()).wait, rows=0)
        with monkeypatch.context() as short:
            short.setattr(sender, "DEADLINE", 0.01)
            short.setattr(sender, "PACE_DEADLINE", 0.01)
            for _ in range(6):
                row()
        gate.set()

    def stage(error=None):
        nonlocal has_failed
        has_failed = error is not None
        with contextlib.suppress(KeyError), stages.in_launcher([context], None, True, False), stages.in_core([context]):
            stages.join(context, ONLY_CORE)
            row()
            if error:
                raise error

    calls = {
        row: 8,
        in_a_thread: 2,
        while_stuck: 1,
        stage: 2,
        lambda: stage(KeyError()): 1,
        lambda: row(key="bad"): 2,
        lambda: row(seeded.choice([copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])(logger)): 2,
        lambda: closer.set_aside(context): 1,
    }
    for call in [*seeded.choices(list(calls), calls.values(), k=30), row]:
        call()
    logger.finish()
    logger.finish(5)
    runs = read_runs(here)  # offline, a run that is continued has a further folder
    assert {run.id for run in runs} == {logger.version}
    for run in runs:
        assert [record.HasField("exit") for record in reader._records(next(run.path.glob("*.wandb")))].count(True) == 1
    last = max(runs, key=lambda run: max((step for step, _ in run.series("good")), default=0))
    delivered = [value for run in runs for _, value in run.series("good")]
    assert len(delivered) == len(set(delivered)) and last.exit_code == has_failed
    assert len(delivered) + last.summary.get("lost_rows", 0) == len(logged)
