"""Each test fails when upstream changes what ``xla/`` relies on, or mends what it works around.

The rank and the launcher's results are pinned in ``test_emulator.py``, where a job runs without our patches.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path
from unittest import mock

import common
import pytest
import torch
from harness import Job
from lightning.fabric.utilities.data import _replace_dunder_methods

from lightning_wandb_xla.util.patch import FABRICS, TRAINERS
from lightning_wandb_xla.xla import lightning, reads, threads

RESULT = "trainer.connectors.logger_connector.result"
CONNECTOR = "trainer.connectors.logger_connector.logger_connector"
LAUNCHER = "strategies.launchers.xla"
PATCHED = [  # packages, module, name, its first parameters, and what its source must still hold
    (TRAINERS, CONNECTOR, "_LoggerConnector.log_metrics", "self metrics step", "convert_tensors_to_scalars"),
    (
        TRAINERS,
        LAUNCHER,
        "_XLALauncher._collect_rank_zero_results",
        "self trainer results",
        "self._strategy.lightning_module_state_dict()",
    ),
    (TRAINERS + FABRICS, LAUNCHER, "_XLALauncher._wrapping_function", "self", "self._strategy.local_rank == 0"),
    (FABRICS, "fabric", "Fabric.log_dict", "self metrics step", "convert_tensors_to_scalars(metrics)"),
    (TRAINERS, RESULT, "_ResultCollection.metrics", "self on_step", "convert_tensors_to_scalars(value)"),
    (TRAINERS, CONNECTOR, "_LoggerConnector.metrics.fget", "self", "on_step = self._first_loop_iter is not None"),
    (TRAINERS, CONNECTOR, "_LoggerConnector.metrics.fget", "self", "return self.trainer._results.metrics(on_step)"),
    (TRAINERS, CONNECTOR, "_LoggerConnector.progress_bar_metrics.fget", "self", "return self._progress_bar_metrics"),
    (TRAINERS, CONNECTOR, "_LoggerConnector.on_batch_end", "self", 'update(metrics["pbar"])'),
    (TRAINERS, CONNECTOR, "_LoggerConnector.epoch_end_reached", "self", "self._first_loop_iter = None"),
    (TRAINERS, "callbacks", "ProgressBar.get_metrics", "self", "trainer.progress_bar_metrics"),
]


@pytest.mark.parametrize(("packages", "module", "path", "parameters", "source"), PATCHED, ids=[p[2] for p in PATCHED])
def test_what_we_patch_in_lightning(packages, module, path, parameters, source):
    for package in packages:
        function = functools.reduce(getattr, path.split("."), importlib.import_module(f"{package}.{module}"))
        assert " ".join(inspect.signature(function).parameters).startswith(parameters)
        assert source in inspect.getsource(function)


@pytest.mark.parametrize(
    "module", [*(f"{p}.strategies.xla" for p in TRAINERS + FABRICS), "lightning.fabric.strategies.xla_fsdp"]
)
def test_the_xla_strategies_use_rank_zero_only_for_one_write(module):
    tree = ast.parse(inspect.getsource(importlib.import_module(module)))
    assert sum(isinstance(node, ast.Name) and node.id == "rank_zero_only" for node in ast.walk(tree)) == 1


@pytest.mark.parametrize(
    ("metrics", "step"),
    [
        ({"a": 1}, None),
        ({"a": 1, "step": 5}, None),
        ({"a": torch.tensor(1.5), "step": torch.tensor(5.0)}, None),
        ({"step": 5}, 2),
        ({"epoch": 9}, None),
    ],
)
def test_we_make_the_row_that_lightning_gives_its_loggers(monkeypatch, metrics, step):
    monkeypatch.setattr(lightning, "_other_loggers", lambda loggers: loggers)
    theirs, ours = common.trainer(False), common.trainer(False)
    for trainer in (theirs, ours):
        trainer.loggers = [mock.Mock()]
        trainer.fit_loop.epoch_loop._batches_that_stepped = 7
    theirs._logger_connector.log_metrics(metrics, step)
    lightning._log_metrics(None, ours._logger_connector, metrics, step)
    assert repr(ours.logger.mock_calls) == repr(theirs.logger.mock_calls) and len(ours.logger.mock_calls) == 2
    assert ours.logged_metrics == theirs.logged_metrics


@pytest.mark.parametrize("shared", [False, True])
def test_two_cores_build_loaders_at_once(shared):
    """Both enter, then the first one leaves. Unshared, it fails once Lightning mends this."""

    class Loader:
        def __init__(self, dataset):
            pass

    plain, replace = Loader.__init__, _replace_dunder_methods
    if shared:
        replace = functools.partial(threads._share_replaced_methods, replace)
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    for core in (first, second):
        core.enter_context(replace(Loader, "dataset"))
    first.close()
    assert getattr(Loader("data"), "__pl_saved_args") == ("data",)
    second.close()
    assert (Loader.__init__ is plain) == shared


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the last filelock for 3.10 decides on its hook at import")
def test_filelock_still_refuses_forks_that_overlap(tmp_path):
    """It does so through an audit hook, which its first lock installs from Python 3.12. Here any passes for that."""
    script = """
        import os, sys, threading
        from unittest import mock

        def fork():
            try:
                os.waitpid(os.fork() or os._exit(0), 0)
            except RuntimeError as error:
                print(error, flush=True)

        def overlap():
            if threading.current_thread() is threading.main_thread():
                thread = threading.Thread(target=fork)
                thread.start()
                thread.join(3)  # a fork that is not refused waits for ours, on another hook's lock

        os.register_at_fork(before=overlap)  # registered before filelock's hook, so it runs after it
        from filelock import FileLock
        with mock.patch("sys.version_info", max(tuple(sys.version_info), (3, 12))), FileLock("lock"):
            pass
        fork()
    """
    assert "os.fork is unsafe while filelock" in Job(tmp_path, textwrap.dedent(script), prefix=["-c"]).wait().output


@pytest.mark.xla
def test_torch_xla_still_needs_our_precautions(tmp_path):
    script = """
        import torch, torch_xla
        from lightning_wandb_xla.xla import api
        total = torch.tensor(2.0, device="xla") * 2
        torch_xla.sync(wait=True)
        clone = total.clone()
        pending = torch_xla._XLAC._check_tensor_need_materialization([clone])
        print("found", api.is_computed(total), api.is_computed(clone), pending)
        other = total * 2
        kinds = {api.kind(one) for one in (other, other.int(), other.expand(2), total)}
        print("found", [api.node_of(other) == api.node_of(one) for one in (other.clone(), total * 2)], len(kinds))
        old = api.unwrapped(total)
        total += 3
        torch_xla.sync(wait=True)
        try:
            api.read([old])
        except RuntimeError as error:
            print("found", "donated" in str(error))
    """
    output = Job(tmp_path, textwrap.dedent(script), prefix=["-c"]).wait().output
    assert [line for line in output.splitlines() if line.startswith("found")] == [
        "found True False [False]",
        "found [True, False] 3",
        "found True",
    ]


@pytest.mark.xla
def test_torch_xla_has_no_other_call_that_reuses_a_buffer():
    import torch_xla

    sources = "".join(file.read_text() for file in Path(torch_xla.__file__).parent.rglob("*.py"))
    called = set(re.findall(r"_XLAC\.(\w*(?:xla_sync_|step_marker|run_cached|clear_pending)\w*)\(", sources))
    assert called == {patch.path.removeprefix("_XLAC.") for patch in reads.patches.declared}
