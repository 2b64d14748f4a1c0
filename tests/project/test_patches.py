import sys
import textwrap
import types
from unittest import mock

import pytest
import wandb
from harness import ROOT, Job

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_runs
from lightning_wandb_xla.upstream import patches, patching, required
from lightning_wandb_xla.upstream.patching import Patch, Scope


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", module := types.ModuleType("library"))
    monkeypatch.setattr(patching, "_applied", {})
    module.call = lambda: "theirs"
    return module


PATCH = Patch(("library", "never.imported"), "call", Scope.RUN, "")


def test_a_patch_is_applied_once_and_undone_with_its_scope(library):
    original = library.call
    for _ in range(2):
        PATCH.wrap(lambda original: f"{original()}, ours")
    patching.undo(Scope.LOGGER)
    patching.undo(Scope.RUN, unless=lambda: True)
    assert library.call() == "theirs, ours"
    patching.undo(Scope.RUN)
    assert library.call is original


def test_a_patch_that_someone_has_covered_stops_acting(library):
    PATCH.wrap(lambda original: "ours")
    with mock.patch("library.call", return_value="mock"):
        patching.undo(Scope.RUN)
        assert library.call() == "mock"
    assert library.call() == "theirs"


def test_a_call_with_an_argument_that_we_do_not_know_is_passed_on(library):
    library.call = lambda metrics, step=None, later=None: ("theirs", later)
    PATCH.wrap(lambda original, metrics, step=None: "ours")
    assert [library.call({}, step=1), library.call({}, later=2), library.call({}, 1, 3)] == [
        "ours",
        ("theirs", 2),
        ("theirs", 3),
    ]


def test_a_plain_script_gets_only_the_patches_that_serve_it(tmp_path):
    script = """
        import common, sys, wandb
        from lightning_wandb_xla import XlaSafeWandbLogger
        from lightning_wandb_xla.upstream import patching
        common.trainer(logger := XlaSafeWandbLogger()).fit(common.Regression())
        patched = sorted({patch.path.rpartition(".")[2] for patch, _ in patching._applied})
        features = sorted(name.split(".")[2] for name in sys.modules if "wandb_xla.features." in name)
        common.note("plain", patched=patched, is_global=vars(wandb).get("run") is logger.experiment, features=features)
    """
    note = Job(tmp_path, textwrap.dedent(script), prefix=["-c"]).wait().note("plain")
    lightnings = ["_call_and_handle_interrupt", "_wrap_and_launch", "dump_checkpoint"]
    assert note["patched"] == [*lightnings, "init", "prepare_data", "teardown"] and note["is_global"]
    assert note["features"] == ["base", "channel", "failures", "labels", "pending_keys"]


def test_every_listed_patch_is_used():
    source = "".join(file.read_text() for file in (ROOT / "lightning_wandb_xla").rglob("*.py"))
    assert [
        name for name, value in vars(patches).items() if value in patches.ALL and f"patches.{name}" not in source
    ] == []


def test_a_missing_private_name_is_named_before_a_run_exists(here, monkeypatch):
    monkeypatch.delattr(wandb.Run, "_console_start")
    required.check.cache_clear()
    with pytest.raises(
        ImportError, match=r"wandb_run.Run._console_start, which wandb [\d.]+ does not.*0\.28\.1 to 0\.32"
    ):
        XlaSafeWandbLogger()
    assert read_runs(here) == []
