import gc
import sys
import textwrap
import types
from unittest import mock

import pytest
from harness import Job
from list_patches import table

from lightning_wandb_xla.util.log import LoggingWarning
from lightning_wandb_xla.util.patch import Patches


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", module := types.ModuleType("library"))
    module.call = lambda: "theirs"
    return module


def patching(replacement, target=":call"):
    patches = Patches()
    patches.wrap(("library", "never.imported"), target, why="It is slower.")(replacement)
    return patches


def test_a_patch_is_applied_once_and_undone_when_its_last_user_has_gone(library):
    original, patches, owner = library.call, patching(lambda original: f"{original()}, ours"), mock.Mock()
    with patches.applied(), patches.applied():
        patches.apply_while_alive(owner), patches.apply_while_alive(owner)
    assert library.call() == "theirs, ours"
    del owner
    gc.collect()
    assert library.call is original


@pytest.mark.parametrize("leaves_first", [0, 1])
def test_two_patches_of_one_target_leave_nothing_in_either_order(library, leaves_first):
    original = library.call
    sets = [patching(lambda original, word=word: f"{original()} {word}") for word in "ab"]
    for patches in sets:
        patches.apply("test")
    sets[leaves_first].release("test")
    assert library.call() == f"theirs {'ba'[leaves_first]}"
    sets[1 - leaves_first].release("test")
    assert library.call is original


def test_a_patch_that_someone_has_covered_stops_acting(library):
    (patches := patching(lambda original: "ours")).apply("test")
    with mock.patch("library.call", return_value="mock"):
        patches.release("test")
        assert library.call() == "mock"
    assert library.call() == "theirs"


def test_a_call_with_an_argument_that_we_do_not_know_is_passed_on_with_one_warning(library):
    library.call = lambda metrics, step=None, later=None: ("theirs", later)
    with patching(lambda original, metrics, step=None: "ours").applied(), pytest.warns(LoggingWarning) as caught:
        results = [library.call({}, step=1), library.call({}, later=2), library.call({}, 1, 3)]
    assert results == ["ours", ("theirs", 2), ("theirs", 3)] and len(caught) == 1


def test_a_missing_name_warns_once_and_changes_nothing(library):
    patches = patching(print, ":Gone.name")
    with pytest.warns(LoggingWarning, match="no library.Gone.name.*cannot mend this: It is slower") as caught:
        patches.apply(), patches.apply()
    assert not hasattr(library, "Gone") and len(caught) == 1


def test_a_plain_script_gets_only_the_patches_that_serve_it(tmp_path):
    script = """
        import common, gc, wandb
        from lightning_wandb_xla import XlaSafeWandbLogger
        from lightning_wandb_xla.util.patch import Patches
        common.trainer(logger := XlaSafeWandbLogger()).fit(common.Regression())
        sets = [one for one in gc.get_objects() if type(one) is Patches]
        patched = sorted({patch.path.rpartition(".")[2] for one in sets for patch, _ in one._overrides})
        common.note("plain", patched=patched, is_global=vars(wandb).get("run") is logger.experiment)
    """
    note = Job(tmp_path, textwrap.dedent(script), prefix=["-c"]).wait().note("plain")
    lightnings = "_call_and_handle_interrupt _wrap_and_launch dump_checkpoint load prepare_data save setup_module"
    assert note["patched"] == sorted(f"{lightnings} init set_global signal teardown unset_globals".split())
    assert note["is_global"]


@pytest.mark.xla
def test_each_patch_is_listed_with_its_reason():
    assert "Fabric.save of lightning (adapter.fabric)\n    No hook lets a checkpoint name its run.\n" in table()
