"""How a session calls its plugins."""

import contextlib
import logging
import threading

import common
import pytest
from internals import session_of

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.session.plugins import Plugin
from lightning_wandb_xla.testing import read_run
from lightning_wandb_xla.util.log import LoggingWarning
from lightning_wandb_xla.util.timeouts import timeouts


class Faulty(Plugin):
    errors = [KeyError(), KeyError(), AssertionError()]

    def on_row(self, row, rank):
        raise self.errors[row.data["a"]]


class Doubling(Plugin):
    def on_row(self, row, rank):
        row.data["twice"] = 2 * row.data["a"]


@pytest.mark.swallows
def test_a_fault_stops_no_other_plugin_and_each_is_logged_with_its_traceback(here, caplog):
    caplog.set_level(logging.DEBUG, "lightning_wandb_xla")
    with (
        XlaSafeWandbLogger() as logger,
        pytest.warns(LoggingWarning, match="Could not run the plugin Faulty") as caught,
    ):
        session_of(logger).plugin(Faulty), session_of(logger).plugin(Doubling)
        for step in range(3):
            logger.log_metrics({"a": step}, step)
    logged = [record.exc_info[1] for record in caplog.records if record.name == "lightning_wandb_xla"]
    assert len(caught) == 2 and logged == Faulty.errors and read_run(here).series("twice") == [(0, 0), (1, 2), (2, 4)]


class Noting(Plugin):
    def __init__(self, session):
        super().__init__(session)
        self.calls, self.has_ticked = [], threading.Event()

    @contextlib.contextmanager
    def noting(self, name):
        self.calls.append(name)
        yield
        self.calls.append(f"/{name}")

    def on_launch(self, workers):
        return self.noting("launch")

    def on_rank(self, rank):
        return self.noting("rank")

    def on_tick(self, client):
        self.has_ticked.set()

    def on_finish(self, client):
        self.calls.append(client.run.id)


def test_the_hooks_come_in_order_and_never_get_the_scripts_error(here):
    model = common.Regression()
    model.on_train_end = lambda: 1 / 0
    with XlaSafeWandbLogger(id="run") as logger, pytest.raises(ZeroDivisionError):
        plugin = session_of(logger).plugin(Noting)
        assert plugin.has_ticked.wait(60)
        common.trainer(logger).fit(model)
    assert plugin.calls == ["launch", "rank", "/rank", "/launch", "run"]


def test_a_logger_that_is_used_again_after_a_later_one_ticks_again(here, monkeypatch):
    monkeypatch.setattr(timeouts, "tick", 0.01)
    first = XlaSafeWandbLogger()
    first.log_metrics({"a": 1})
    XlaSafeWandbLogger()
    plugin = session_of(first).plugin(Noting)
    assert not plugin.has_ticked.wait(0.1)
    first.log_metrics({"a": 2})
    assert plugin.has_ticked.wait(60)
    first.finish()
