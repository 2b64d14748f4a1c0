"""The list of features, with no logger and no wandb."""

import logging
import types

import pytest

from lightning_wandb_xla.features import base, per_core
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.notices import LoggingWarning, Once
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.plan import Options, Plan
from lightning_wandb_xla.run.rows import Row


def channel_in(folder, **options):
    plan = Plan({}, Options(**options))
    return Channel(types.SimpleNamespace(key="key", plan=plan, folder=SharedFolder(str(folder)), once=Once()))


class Faulty(base.Feature):
    def on_row(self, row, core):
        raise row.data["error"]


class Echo(base.Feature):
    def on_row(self, row, core):
        return row, None


@pytest.mark.swallows
def test_a_fault_stops_no_other_feature_and_each_is_logged_with_its_traceback(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(base, "FEATURES", {":Faulty": bool, ":Echo": bool, ":Off": lambda options: options.health})
    monkeypatch.setattr(base, "_class", lambda name: globals()[name[1:]])
    caplog.set_level(logging.DEBUG, "lightning_wandb_xla")
    features, errors = base.FeatureList(channel_in(tmp_path)), [KeyError(), KeyError(), AssertionError()]
    with pytest.warns(LoggingWarning, match="Could not run the feature Faulty") as caught:
        for row in (Row({"error": error}) for error in errors):
            assert features.each(lambda feature, row=row: feature.on_row(row, None)) == [(row, None)]
    assert len(caught) == 2 and [record.exc_info[1] for record in caplog.records] == errors


def test_a_feature_can_be_tested_alone(tmp_path):
    feature, rows = per_core.PerCore(channel := channel_in(tmp_path)), []
    row, outbox = feature.on_row(Row({}, own={"loss": 2.0, "text": "no"}), Core(3, 4, 3, 0))
    outbox.add(row)
    feature.close()
    per_core.collect(channel.folder, rows.append)
    assert [row.data for row in rows] == [{"per_core/loss/3": 2.0}]
