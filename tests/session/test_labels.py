"""Two processes have one run open, and change its name, tags and notes."""

import pytest
from harness import until
from internals import session_of

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client import annotate, opening
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.testing import read_run, reader


@pytest.fixture
def logger(here):
    return XlaSafeWandbLogger("old", tags=["kept", "dropped"], config={"lr": 1}, settings={"console": "off"})


@pytest.fixture
def other(logger):
    """It is attached as the watchdog is."""
    session = session_of(logger)
    return RunClient(opening.attach(session.info, None, {}), session.info, session.job.main_run, session.sender)


def relabel(logger):
    run = logger.experiment
    run.name, run.tags = "new", [*(tag for tag in run.tags if tag != "dropped"), "added"]
    session_of(logger).flush()


def stall(other):
    annotate.add_tag(other.run, other.discovery, "stalled")
    assert other.acknowledge()


def test_our_tag_keeps_what_the_script_has_set_in_another_process(here, logger, other):
    relabel(logger)
    stall(other)
    logger.finish()
    assert (read_run(here).name, read_run(here).tags) == ("new", ["kept", "added", "stalled"])


def test_the_scripts_change_keeps_our_tag_from_another_process(here, logger, other):
    stall(other)
    session_of(logger).tick()
    relabel(logger)
    logger.finish()
    assert (read_run(here).name, read_run(here).tags) == ("new", ["kept", "stalled", "added"])


def test_the_later_of_a_failure_and_its_clearing_wins(here, logger, other):
    own = session_of(logger).host_client
    for client, failures in ((own, [Cause("error", "line")]), (other, [])) * 2:
        client.call(lambda run, failures=failures: annotate.show_failures(run, other.discovery, failures))
        assert client.acknowledge()
    logger.finish()
    assert read_run(here).tags == ["kept", "dropped", "recovered"]


def test_a_stall_that_is_tagged_as_the_job_fails(here, logger, other, monkeypatch):
    show = annotate.show_failures
    monkeypatch.setattr(annotate, "show_failures", lambda *args: stall(other) or show(*args))
    with pytest.raises(ZeroDivisionError), logger:
        raise ZeroDivisionError
    assert read_run(here).tags == ["kept", "dropped", "stalled", "failed"]


def test_our_tag_does_not_bring_back_an_old_config_value(here, logger, other):
    logger.experiment.config.update({"lr": 2}, allow_val_change=True)
    session_of(logger).flush()
    stall(other)
    logger.finish()
    assert read_run(here).config == {"lr": 2} and "stalled" in read_run(here).tags


def test_a_failure_keeps_what_was_edited_on_the_runs_page(online):
    with pytest.raises(ZeroDivisionError), XlaSafeWandbLogger("old", tags=["kept", "dropped"], notes="old") as logger:
        (stored,) = online._backend._runs.values()
        logger.experiment.notes = "the script's"
        until(lambda: online.runs[0].notes == "the script's")
        stored.fields.update(displayName="edited", tags=["kept", "added"], groupName="moved", notes="old")
        raise ZeroDivisionError
    (run,) = online.runs  # the server gave the old notes, as it would if the script's had yet to arrive
    assert (run.name, run.tags) == ("edited", ["kept", "added", "failed"])
    assert (run.group, run.notes) == ("moved", "the script's")


def test_a_second_alert_of_one_title_need_not_wait_for_a_minute(here, logger):
    for text in ("first", "second"):
        annotate.alert(logger.experiment, "Stalled", text)
    logger.finish()
    records = reader._records(next(read_run(here).path.glob("*.wandb")))
    assert [one.alert.wait_duration for one in records if one.HasField("alert")] == [1, 1]  # milliseconds


def test_a_value_that_the_config_has_refused_does_not_keep_a_failure_from_showing(here, logger):
    with pytest.raises(TypeError):
        logger.log_hyperparams({"by type": {frozenset(): 1}})
    with pytest.raises(KeyError), logger:
        raise KeyError
    assert "failed" in read_run(here).tags
