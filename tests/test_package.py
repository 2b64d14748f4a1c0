"""The package as a whole: what it offers, what importing it costs, and how its parts depend on each other."""

import ast
import json

import common
import pytest
from harness import ROOT, Job, xla

PACKAGE = ROOT / "lightning_wandb_xla"
LAYERS = ["notices", "upstream", "ranks", "run", "metrics", "adapter"]

BYSTANDER = """
import json, signal, sys, threading
import lightning as L, pytorch_lightning as pl
def state():
    return [L.pytorch.trainer.call._call_and_handle_interrupt, threading.Thread.start, signal.getsignal(15)]
before = state()
callbacks = [*L.Trainer(accelerator="cpu").callbacks, *pl.Trainer(accelerator="cpu").callbacks]
callbacks += L.Fabric(accelerator="cpu")._callbacks
modules = sorted(name for name in sys.modules if name.startswith(("wandb", "lightning_wandb")))
print(json.dumps([modules, state() == before, [c for c in map(repr, callbacks) if "wandb" in c]]))
"""


def test_a_process_that_constructs_no_logger_is_unchanged(tmp_path):
    output = Job(tmp_path, BYSTANDER, prefix=["-c"]).wait().output
    assert json.loads(output.splitlines()[-1]) == [["lightning_wandb_xla", "lightning_wandb_xla._factories"], True, []]
    assert "entry point" not in output


def test_importing_the_package_imports_nothing_else(tmp_path):
    script = "import importlib, sys; n = len(sys.modules); import lightning_wandb_xla._factories"
    script += "; print(len(sys.modules) - n)"
    assert Job(tmp_path, script, prefix=["-c"]).wait().output == "2\n"


def test_imports_point_down():
    for file in PACKAGE.rglob("*.py"):
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_wandb_xla."):
                target = node.module.split(".")[1]
                assert target != "testing" or part in ("testing", "__main__"), file
                assert part not in LAYERS or target in LAYERS[: LAYERS.index(part) + 1], file


@pytest.mark.parametrize(("setup", "layout"), [xla("tpu", "2x2"), ("ddp_fork", None)])
def test_pytorch_lightning_alone_and_mixed(tmp_path, setup, layout):
    job = Job(tmp_path, "standalone.py", setup, layout=layout).wait()
    note = job.note("own")
    assert (note["callbacks"], note["is_stock"], note["imported_lightning"]) == (1, True, False)
    for way in ("own", "mixed", "reversed"):
        assert (job.run(way).series("tag"), job.run(way).exit_code) == (common.tags(4), 0)
    assert len(job.run("own").series("gradients/linear.bias")) == 1
