"""Two holders of one run change its name, tags and notes. Each step has reached wandb's service before the next."""

import itertools
from pathlib import Path

import pytest
import wandb
from harness import until

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.handle import Handle
from lightning_wandb_xla.run import opening, report
from lightning_wandb_xla.run.labels import Labels
from lightning_wandb_xla.testing import read_run
from lightning_wandb_xla.upstream import wandb_run


class Holder:
    def __init__(self, run, path):
        self.run, self.labels = run, Labels(SharedFolder(str(path)), run)

    def change(self, change):
        change(self.run)
        wandb_run.acknowledge(self.run)

    def exchange(self):
        if self.labels.exchange():
            self.change(wandb_run.send_labels)


def two_holders(path, **init):
    run = wandb.init(name="old", tags=["kept", "dropped"], settings={"console": "off"}, **init)
    return Holder(run, path), Holder(opening.attach(Handle.of(run), None, {}), path)


def finished(holder, path):
    holder.run.finish()
    wandb.teardown()  # in older releases, wandb's own finish returns before the file is whole
    return read_run(path)


def relabel(run):
    run.name, run.tags = "new", [*(tag for tag in run.tags if tag != "dropped"), "added"]


def stall(run):
    report.show_stall(run, "verdict", "report")
    run.notes = "noted"


@pytest.mark.parametrize("order", sorted({"".join(order) for order in itertools.permutations("aabb")}))
def test_changes_that_cross_are_all_kept(here, order):
    """Each holder makes its change, and then exchanges once."""
    a, b = two_holders(here)
    steps = {"a": [lambda: a.change(relabel), a.exchange], "b": [lambda: b.change(stall), b.exchange]}
    for who in order:
        steps[who].pop(0)()
    run = finished(a, here)
    assert (run.name, run.notes, sorted(run.tags)) == ("new", "noted", ["added", "kept", "stalled"])


def test_the_later_change_of_one_label_wins(here):
    a, b = two_holders(here)
    for holder, failures in ((a, [["line", ""]]), (b, []), (a, [["line", ""]]), (b, [])):
        holder.exchange()
        holder.change(lambda run, failures=failures: report.show(run, failures))
        holder.exchange()
    a.exchange()
    assert a.run.tags == b.run.tags == ("kept", "dropped", "recovered")


def test_the_order_of_the_tags_is_kept(here):
    a, b = two_holders(here)
    for tags in (("best", "kept", "dropped"), ("dropped", "kept", "best")):
        b.change(lambda run, tags=tags: setattr(run, "tags", tags))
        b.exchange(), a.exchange()
        assert a.run.tags == tags


def test_an_emptied_folder_brings_back_no_old_label(here):
    a, b = two_holders(here)
    a.change(relabel)
    a.exchange(), b.exchange()
    b.run.name, b.run.tags = "newer", ["kept"]
    b.exchange(), a.exchange()
    for note in filter(Path.is_file, here.iterdir()):
        note.unlink()
    a.exchange()
    assert (a.run.name, a.run.tags) == ("newer", ("kept",))


def test_a_change_that_is_made_during_an_exchange(here, monkeypatch):
    a, b = two_holders(here)
    b.change(stall)
    b.exchange()
    read_all = SharedFolder.read_all
    with monkeypatch.context() as patch:
        patch.setattr(SharedFolder, "read_all", lambda *args: a.change(relabel) or read_all(*args))
        a.exchange()
    a.exchange()
    run = finished(a, here)
    assert (run.name, run.notes, sorted(run.tags)) == ("new", "noted", ["added", "kept", "stalled"])


def test_a_second_failure_does_not_undo_a_tag_that_is_not_yet_known(here):
    a, b = two_holders(here)
    a.change(lambda run: report.show(run, [["first", ""]]))
    a.exchange(), b.exchange()
    b.change(stall)
    a.change(lambda run: report.show(run, [["first", ""], ["second", ""]]))
    assert finished(a, here).tags == ["kept", "dropped", "failed", "stalled"]


def test_a_stall_that_is_tagged_as_the_job_fails(here, monkeypatch):
    show = report.show

    def show_after_the_watchdog(run, failures):
        watchdog.change(stall)
        watchdog.exchange()
        show(run, failures)

    monkeypatch.setattr(report, "show", show_after_the_watchdog)
    with pytest.raises(ZeroDivisionError), XlaSafeWandbLogger() as logger:
        watchdog = Holder(opening.attach(logger._session.handle(), None, {}), logger._session._context.folder.path)
        raise ZeroDivisionError
    assert sorted(read_run(here).tags) == ["failed", "stalled"]


def test_a_failure_does_not_bring_back_an_old_config_value(here):
    a, b = two_holders(here, config={"lr": 1})
    b.change(lambda run: run.config.update({"lr": 2}, allow_val_change=True))
    a.change(lambda run: report.show(run, [["line", ""]]))
    run = finished(a, here)
    assert run.config == {"lr": 2} and "failed" in run.tags


def test_a_failure_keeps_what_was_edited_on_the_runs_page(online):
    with pytest.raises(ZeroDivisionError), XlaSafeWandbLogger("old", tags=["kept", "dropped"], notes="old") as logger:
        (stored,) = online._backend._runs.values()
        logger.experiment.notes = "the script's"
        until(lambda: online.runs[0].notes == "the script's")
        stored.fields.update(displayName="edited", tags=["kept", "added"], groupName="moved", notes="old")
        raise ZeroDivisionError
    (run,) = online.runs  # the server gave the old notes, as it would if the script's had yet to arrive
    assert (run.name, run.tags, run.group, run.notes) == (
        "edited",
        ["kept", "added", "failed"],
        "moved",
        "the script's",
    )
