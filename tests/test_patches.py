import sys
import types
from unittest import mock

import pytest
import wandb
from harness import ROOT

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


def test_the_manual_lists_exactly_these_patches():
    text = " ".join((ROOT / "docs/patches.rst").read_text().split())
    rows = [row.strip() for row in text.partition("Until")[2].partition("Private names")[0].split("* - ")[1:]]
    found = [[cell.strip(" `-") for cell in row.split(" - ")] for row in rows]
    assert [(path, reason, until.split(" --")[0]) for _, path, reason, until in found] == [
        (patch.path, patch.reason, patch.scope.value) for patch in patches.ALL
    ]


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
