"""Each test fails when upstream changes a private name that ``loop``, ``stalls`` or ``health`` relies on."""

import importlib
import sys
import textwrap

import common
import pytest
import torch
from harness import Job

from lightning_wandb_xla import loop
from lightning_wandb_xla.health import detector, trace
from lightning_wandb_xla.stalls import startup
from lightning_wandb_xla.util import frames


@pytest.mark.parametrize("patch", loop.patches.declared + startup.patches.declared, ids=lambda patch: patch.path)
def test_what_we_patch_exists(patch):
    pytest.importorskip(patch.modules[0].partition(".")[0])
    found = importlib.import_module(patch.modules[0])
    for name in patch.path.split("."):
        found = getattr(found, name)
    assert callable(found)


def test_torch_still_counts_the_frames_that_it_has_compiled():
    from torch._dynamo import convert_frame

    before = convert_frame.FRAME_COUNTER
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert before < convert_frame.FRAME_COUNTER and detector.has_compiled()


def test_a_mode_can_still_be_slipped_in_below_the_scripts_own():
    with torch.overrides.BaseTorchFunctionMode():
        first, second = trace.Trace([]), trace.Trace([])  # as of `emulate --diagnose` and of a logger
    seen = []
    for ours in (first, second):
        seen.append(torch.overrides._get_current_function_mode_stack())
        ours.stop()
    assert (seen, torch.overrides._get_current_function_mode_stack()) == ([[second, first], [second]], [])


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_save_checkpoint"])
def test_a_stack_still_shows_which_hook_lightning_has_called(here, hook):
    stacks = []
    callback = common.L.pytorch.callbacks.LambdaCallback(**{hook: lambda *_: stacks.append(sys._getframe(1))})
    common.trainer(False, callbacks=[callback], enable_checkpointing=True).fit(common.Regression())
    inside = frames.Frame("/lib/site-packages/lightning/callback.py", 1, f"Other.{hook}")
    assert frames.place((inside, *frames.stack_of(stacks[0]))) == f"the hook Other.{hook} (callback.py:1)"


@pytest.mark.xla
def test_xla_still_has_the_counters_that_we_read(tmp_path):
    script = """
        import torch, torch_xla
        from lightning_wandb_xla.xla import counters
        x = torch.ones(2).to("xla")
        for _ in range(2):
            (x + 2).cpu()
        print("found", counters.compiles(), counters.graphs(), counters.unfinished_compiles(), counters.reads())
        x.unique().sum().item()
        print("found", counters.fallbacks(), counters.count(counters.ITEM))
    """
    output = Job(tmp_path, textwrap.dedent(script), prefix=["-c"]).wait().output
    assert "found 1 2 0 2\nfound {'aten::_unique2': 1} 1" in output
