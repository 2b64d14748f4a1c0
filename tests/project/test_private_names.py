"""A later wandb may rename what we use of it. Then a job either works, or is told which versions are tested."""

import re
import shutil
from pathlib import Path

import common
import pytest
import wandb
from harness import ROOT, Job

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client import service
from lightning_wandb_xla.testing import read_run, read_runs

TESTED = r"which wandb [\d.]+ does not have. It is tested with wandb 0\.28\.2 to 0\.32"


@pytest.fixture(autouse=True)
def unchecked():
    service.require_names.cache_clear()


def test_each_private_name_that_we_use_is_listed_and_there():
    source = "".join(file.read_text() for file in (ROOT / "lightning_wandb_xla/client").glob("*.py"))
    used = set(re.findall(r'(?:(?<!self)\.|attr\([^"\n]*, ")(_[a-z]\w+)', source))
    listed = {name for setup in service.NAMES.values() for text in setup.values() for name in text.split()}
    assert used - listed == {"_wandbs_class", "_reconstructor", "_set_run_obj"}  # ours, copyreg's, and a patch's
    assert [service.require_names(setup) for setup in service.NAMES] == [None] * 4


def test_a_missing_name_is_an_error_before_a_run_exists(here, monkeypatch):
    monkeypatch.delattr(wandb.sdk.data_types.utils, "history_dict_to_json")
    with pytest.raises(ImportError, match=f"needs history_dict_to_json of wandb.sdk.data_types.utils, {TESTED}"):
        XlaSafeWandbLogger()
    assert read_runs(here) == []


def test_a_name_that_only_another_set_up_needs_stops_only_that(here, monkeypatch):
    monkeypatch.delattr(wandb.sdk.wandb_login, "_login")
    monkeypatch.delattr(wandb.sdk.wandb_init, "_attach")
    with XlaSafeWandbLogger() as logger:
        logger.log_metrics({"tag": 0.0}, 0)
        with pytest.raises(ImportError, match=f"For workers.*{TESTED}"):
            common.trainer(logger, "ddp_fork").fit(common.Regression())
    assert read_run(here).series("tag") == common.tags(1)


@pytest.mark.slow
def test_a_renamed_attribute_of_an_instance_is_missed_too(tmp_path):
    source, copy = Path(wandb.__file__).parent, tmp_path / "newer/wandb"
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("bin"))
    file = copy / "sdk/wandb_setup.py"
    file.write_text(re.sub(r"\._connection\b", "._renamed", file.read_text()))
    script = "import lightning_wandb_xla; lightning_wandb_xla.XlaSafeWandbLogger()"
    job = Job(tmp_path, script, prefix=["-c"], env={"PYTHONPATH": str(copy.parent)}).wait(1)
    assert re.search(f"needs _connection of .*{TESTED}", job.output)
