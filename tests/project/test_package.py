"""The package as a whole: what importing it costs, and what a plain job pays for it."""

import json
import sys

import common
import pytest
from harness import Job, xla
from internals import session_of

import lightning_wandb_xla
from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.rank import Rank

BYSTANDER = """
import json, signal, sys, threading
import lightning as L, pytorch_lightning as pl
def state():
    return [L.pytorch.trainer.call._call_and_handle_interrupt, threading.Thread.start, signal.getsignal(15)]
before = state()
callbacks = [*L.Trainer(accelerator="cpu").callbacks, *pl.Trainer(accelerator="cpu").callbacks]
callbacks += L.Fabric(accelerator="cpu")._callbacks
files = {name for name, module in sys.modules.items() if "__file__" in vars(module)}
modules = sorted(name for name in files if name.startswith(("wandb", "lightning_wandb")))
print(json.dumps([modules, state() == before, [c for c in map(repr, callbacks) if "wandb" in c]]))
"""


def test_a_process_that_constructs_no_logger_is_unchanged(tmp_path):
    output = Job(tmp_path, BYSTANDER, prefix=["-c"]).wait().output
    assert json.loads(output.splitlines()[-1]) == [["lightning_wandb_xla", "lightning_wandb_xla._factories"], True, []]
    assert "entry point" not in output


def test_importing_the_package_imports_nothing_else(tmp_path):
    script = "import importlib, sys, types; before = set(sys.modules); import lightning_wandb_xla._factories"
    script += "; print(sum(hasattr(sys.modules[name], '__file__') for name in sys.modules.keys() - before))"
    assert Job(tmp_path, script, prefix=["-c"]).wait().output == "2\n"


PLAIN = """
import os, sys, threading
import common
import lightning_wandb_xla
from lightning_wandb_xla import XlaSafeWandbLogger
listed = []
sys.addaudithook(lambda event, args: event in ("os.listdir", "os.scandir") and listed.append(str(args[0])))
class Model(common.Regression):
    def on_train_start(self):
        listed.clear()
    def on_train_end(self):
        threads = [thread for thread in threading.enumerate() if thread.name == "lightning-wandb-xla"]
        common.note("trained", listed=[path for path in listed if "-xla-" in path], threads=len(threads))
common.trainer(XlaSafeWandbLogger(), max_epochs=5).fit(Model())
files = {name: vars(module).get("__file__") or "" for name, module in sys.modules.items()}
common.note("loaded", modules=[name for name, file in files.items() if file.startswith(*lightning_wandb_xla.__path__)])
"""


def test_a_plain_job_loads_no_feature_and_looks_at_no_folder_while_it_trains(tmp_path):
    job = Job(tmp_path, PLAIN, prefix=["-c"]).wait()
    modules = job.note("loaded")["modules"]
    features = {"watch", "health", "stalls", "xla", "loop", "per_core", "log_model", "self_log", "testing", "numbers"}
    assert len(modules) <= 60 and not features & {name.split(".")[1] for name in modules if "." in name}
    # The sender and the thread that waits for SIGTERM. There is no housekeeper.
    assert (job.note("trained")["listed"], job.note("trained")["threads"]) == ([], 2)


@pytest.mark.parametrize(("global_rank", "most"), [(0, 21), (1, 9)])
def test_a_row_takes_few_of_our_calls(here, global_rank, most):
    calls = []
    with XlaSafeWandbLogger() as logger:
        session_of(logger).place.set_strategy_rank(Rank(global_rank, 2, global_rank, 0))
        for step in range(4):
            calls.clear()
            sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
            logger.log_metrics({"loss": 0.5}, step)
            sys.setprofile(None)
    ours = [code.co_name for code in calls if code.co_filename.startswith(*lightning_wandb_xla.__path__)]
    assert "log_metrics" in ours and len(ours) <= most, ours


@pytest.mark.parametrize(("setup", "layout"), [xla("tpu", "2x2", slow=True), ("ddp_fork", None)])
def test_pytorch_lightning_alone_and_mixed(tmp_path, setup, layout):
    job = Job(tmp_path, "pytorch_lightning_alone.py", setup, layout=layout).wait()
    note = job.note("own")
    assert (note["callbacks"], note["is_stock"], note["imported_lightning"]) == (1, True, False)
    for way in ("own", "mixed", "reversed"):
        assert (job.run(way).series("tag"), job.run(way).exit_code) == (common.tags(4), 0)
    assert len(job.run("own").series("gradients/linear.bias")) == 1
