import functools
import threading
import tracemalloc
import types

import pytest
from internals import session_of

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client import sender
from lightning_wandb_xla.testing import read_run
from lightning_wandb_xla.util.log import LoggingWarning
from lightning_wandb_xla.util.timeouts import timeouts


def test_a_full_queue_waits_once_then_counts_the_loss(here, monkeypatch):
    monkeypatch.setattr(sender, "LIMIT", 5)
    monkeypatch.setattr(timeouts, "keep_pace", 0.01)
    with XlaSafeWandbLogger() as logger:
        gate = threading.Event()
        session_of(logger).sender.put(gate.wait, rows=0)
        with monkeypatch.context() as short, pytest.warns(LoggingWarning, match="stopped taking rows") as caught:
            for step in range(10):
                short.setattr(timeouts, "unresponsive", 0.05)
                if step == 5:
                    short.setattr(session_of(logger).sender._progress, "wait", None)  # a second wait would raise
                logger.log_metrics({"a": step}, step)
        gate.set()
    run = read_run(here)
    assert len(caught) == 1 and [step for step, _ in run.series("a")] == [0, 1, 2, 3] and run.summary["lost_rows"] == 6


@pytest.mark.swallows
def test_a_full_queue_that_moves_loses_nothing(monkeypatch):
    monkeypatch.setattr(sender, "LIMIT", 2)
    done, lost = [], []
    box = sender.Sender(types.SimpleNamespace(add=lambda cause, rows: lost.extend([cause] * rows)))
    for i in range(500):
        box.put(functools.partial(done.append, i))
    box.put(lambda: 1 / 0)
    assert box.flush() and done == list(range(500)) and len(lost) == 1 and "ZeroDivisionError" in lost[0]
    box.close()


def test_a_new_step_waits_for_the_rows_of_the_step_before_last(here):
    with XlaSafeWandbLogger() as logger:
        box, waiting, sent = session_of(logger).sender, threading.Event(), []
        wait = box._progress.wait
        box._progress.wait = lambda timeout: waiting.set() or wait(60)
        box.put(lambda: waiting.wait() and sent.append("row"))
        logger.log_metrics({}, 1)
        logger.log_metrics({}, 1)
        assert sent == []
        logger.log_metrics({}, 2)
        assert sent == ["row"]


def test_a_quick_job_is_done_though_no_other_follows():
    box = sender.Sender(sender.LostRows())
    box.put((done := threading.Event()).set, is_quick=True)
    assert done.wait(60)
    box.close()


def test_memory_is_flat(here):
    # An earlier test's thread may load source files meanwhile, to print a traceback.
    ours = [tracemalloc.Filter(True, f"*/{package}/*") for package in ("lightning_wandb_xla", "wandb")]
    with XlaSafeWandbLogger() as logger:
        tracemalloc.start()
        held = []
        for _ in range(2):
            for step in range(2000):
                logger.log_metrics({"a": 1.0}, step)
            logger.finalize("success")
            held.append(sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces))
        tracemalloc.stop()
    assert held[1] - held[0] < 2000 * 20  # a row that was kept would be ten times that
