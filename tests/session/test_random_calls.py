"""Seeded random sequences of calls on a logger with the real service."""

import contextlib
import copy
import pickle
import random
import threading

import pytest
from internals import session_of

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client import run as wandb_run
from lightning_wandb_xla.client import sender
from lightning_wandb_xla.rank import SINGLE_RANK
from lightning_wandb_xla.session import stage
from lightning_wandb_xla.session.join import join
from lightning_wandb_xla.testing import read_run, reader
from lightning_wandb_xla.util.timeouts import timeouts


@pytest.mark.swallows
@pytest.mark.filterwarnings("ignore::lightning_wandb_xla.util.log.LoggingWarning")
@pytest.mark.parametrize("seed", range(8))
def test_every_sequence_of_calls_gives_one_run_and_accounts_for_each_row(here, monkeypatch, seed):
    seeded, logged, log = random.Random(seed), [], wandb_run.log
    monkeypatch.setattr(wandb_run, "log", lambda run, row, *rest: log(run, row, *rest) if "bad" not in row else 1 / 0)
    monkeypatch.setattr(sender, "LIMIT", 4)
    logger = XlaSafeWandbLogger(eager=seed % 2 == 0, settings={"silent": True})
    session, has_failed = session_of(logger), False

    def row(through=logger, key="good"):
        logged.append(key)
        through.log_metrics({key: len(logged)}, len(logged))

    def in_a_thread():
        (thread := threading.Thread(target=row)).start()
        thread.join()

    def while_stuck():
        row()
        session.sender.put((gate := threading.Event()).wait, rows=0)
        with monkeypatch.context() as short:
            short.setattr(timeouts, "unresponsive", 0.01)
            short.setattr(timeouts, "keep_pace", 0.01)
            for _ in range(6):
                row()
        gate.set()

    def run_stage(error=None):
        nonlocal has_failed
        has_failed = error is not None
        with contextlib.suppress(KeyError), stage.launch([session], None, True), stage.as_rank([session], None):
            join([session], SINGLE_RANK)
            row()
            if error:
                raise error

    calls = {
        row: 8,
        in_a_thread: 2,
        while_stuck: 1,
        run_stage: 2,
        lambda: run_stage(KeyError()): 1,
        lambda: row(key="bad"): 2,
        lambda: row(seeded.choice([copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])(logger)): 2,
    }
    for call in [*seeded.choices(list(calls), calls.values(), k=30), row]:
        call()
    logger.finish()
    logger.finish(5)
    run = read_run(here)
    assert [record.HasField("exit") for record in reader._records(next(run.path.glob("*.wandb")))].count(True) == 1
    delivered = [value for _, value in run.series("good")]
    assert len(delivered) == len(set(delivered)) and (run.id, run.exit_code) == (logger.version, has_failed)
    assert len(delivered) + run.summary.get("lost_rows", 0) == len(logged)
