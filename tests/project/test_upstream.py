"""Each test fails when upstream changes what one of our patches relies on, or mends what it works around.

The rank and the launcher's results are pinned in ``test_emulator.py``, where a job runs without our patches.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import multiprocessing.pool
import multiprocessing.queues
import os
import re
import sys
import textwrap
from pathlib import Path
from unittest import mock

import common
import pytest
import torch
import wandb
from harness import Job
from lightning.fabric.utilities.data import _replace_dunder_methods
from lightning.pytorch.loggers import WandbLogger
from wandb.sdk.lib.service.service_connection import ServiceConnection

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.notices import LoggingWarning
from lightning_wandb_xla.testing import read_run
from lightning_wandb_xla.upstream import lightning_loaders, lightning_metrics, patches, patching, places
from lightning_wandb_xla.upstream import torch as upstream_torch

TRAINERS, FABRICS = ("lightning.pytorch", "pytorch_lightning"), ("lightning.fabric", "lightning_fabric")
LOGGING = "trainer.connectors.logger_connector"
CONNECTOR = f"{LOGGING}.logger_connector"
SIGNALS = "trainer.connectors.signal_connector"
PATCHED = [  # packages, module, name, its first parameters, and what its source must still hold
    (TRAINERS, "trainer.call", "_call_and_handle_interrupt", "trainer trainer_fn", "launcher.launch(trainer_fn"),
    (TRAINERS, "trainer.connectors.data_connector", "_DataConnector.prepare_data", "self", "self.trainer"),
    (
        TRAINERS,
        "trainer.connectors.checkpoint_connector",
        "_CheckpointConnector.dump_checkpoint",
        "self",
        "if not weights_only",
    ),
    (
        TRAINERS,
        CONNECTOR,
        "_LoggerConnector.log_metrics",
        "self metrics step",
        "convert_tensors_to_scalars",
    ),
    (TRAINERS, f"{LOGGING}.result", "_ResultCollection.update_metrics", "self key value", "self[key]"),
    (
        TRAINERS,
        "strategies.launchers.xla",
        "_XLALauncher._collect_rank_zero_results",
        "self trainer results",
        "self._strategy.lightning_module_state_dict()",
    ),
    (
        TRAINERS + FABRICS,
        "strategies.launchers.xla",
        "_XLALauncher._wrapping_function",
        "self",
        "self._strategy.local_rank == 0",
    ),
    (FABRICS, "fabric", "Fabric._wrap_and_launch", "self to_run", "launcher.launch(to_run"),
    (FABRICS, "fabric", "Fabric.save", "self path state filter", "save_checkpoint("),
    (FABRICS, "fabric", "Fabric.load", "self path state", "return remainder"),
    (FABRICS, "fabric", "Fabric.setup_module", "self module", "self._models_setup += 1\n        return module"),
    (TRAINERS, SIGNALS, "_SignalConnector._sigterm_notifier_fn", "self signum", "self.received_sigterm = True"),
    (TRAINERS, SIGNALS, "_SignalConnector._slurm_sigusr_handler_fn", "self signum", '"scontrol", "requeue"'),
    (FABRICS, "fabric", "Fabric.log_dict", "self metrics step", "convert_tensors_to_scalars(metrics)"),
    (TRAINERS, f"{LOGGING}.result", "_ResultCollection.metrics", "self on_step", "convert_tensors_to_scalars(value)"),
    (TRAINERS, CONNECTOR, "_LoggerConnector.metrics.fget", "self", "self._first_loop_iter is not None"),
    (TRAINERS, CONNECTOR, "_LoggerConnector.progress_bar_metrics.fget", "self", "return self._progress_bar_metrics"),
    (TRAINERS, CONNECTOR, "_LoggerConnector.on_batch_end", "self", 'update(metrics["pbar"])'),
    (TRAINERS, CONNECTOR, "_LoggerConnector.epoch_end_reached", "self", "self._first_loop_iter = None"),
    (TRAINERS, "callbacks", "ProgressBar.get_metrics", "self", "trainer.progress_bar_metrics"),
]


@pytest.mark.parametrize(("packages", "module", "path", "parameters", "source"), PATCHED, ids=[p[2] for p in PATCHED])
def test_what_we_patch_in_lightning(packages, module, path, parameters, source):
    for package in packages:
        function = importlib.import_module(f"{package}.{module}")
        for name in path.split("."):
            function = getattr(function, name)
        assert " ".join(inspect.signature(function).parameters).startswith(parameters)
        assert source in inspect.getsource(function)


@pytest.mark.parametrize(
    "module", [*(f"{p}.strategies.xla" for p in TRAINERS + FABRICS), "lightning.fabric.strategies.xla_fsdp"]
)
def test_the_xla_strategies_use_rank_zero_only_for_one_write(module):
    tree = ast.parse(inspect.getsource(importlib.import_module(module)))
    assert sum(isinstance(node, ast.Name) and node.id == "rank_zero_only" for node in ast.walk(tree)) == 1


@pytest.mark.parametrize(
    ("metrics", "step"), [({"a": 1}, None), ({"a": 1, "step": 5}, None), ({"step": 5}, 2), ({"epoch": 9}, None)]
)
def test_we_take_the_row_that_lightning_gives_its_loggers(metrics, step):
    theirs, ours = common.trainer(False), common.trainer(False)
    theirs.loggers = [logger := mock.Mock()]
    theirs._logger_connector.log_metrics(metrics, step)
    row, row_step = lightning_metrics.take_row(
        type(ours._logger_connector).log_metrics, ours._logger_connector, metrics, step
    )
    assert logger.mock_calls == [mock.call.log_metrics(metrics=row, step=row_step), mock.call.save()]
    assert ours.logged_metrics == theirs.logged_metrics


@pytest.mark.parametrize("shared", [False, True])
def test_two_cores_build_loaders_at_once(shared):
    """Both enter, then the first one leaves. Unshared, it fails once Lightning mends this."""

    class Loader:
        def __init__(self, dataset):
            pass

    plain, replace = Loader.__init__, _replace_dunder_methods
    if shared:
        replace = functools.partial(lightning_loaders._shared, replace)
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    for core in (first, second):
        core.enter_context(replace(Loader, "dataset"))
    first.close()
    assert getattr(Loader("data"), "__pl_saved_args") == ("data",)
    second.close()
    assert (Loader.__init__ is plain) == shared


def test_a_missing_name_warns_once_and_changes_nothing():
    gone = patching.Patch(("wandb",), "Gone.name", patching.Scope.RUN, "It is slower.")
    with pytest.warns(LoggingWarning, match="no wandb.Gone.name, so we cannot mend this: It is slower") as caught:
        for _ in range(2):
            gone.wrap(print)
    assert not hasattr(wandb, "Gone")
    assert len(caught) == 1


def test_wandb_can_still_be_told_to_close_a_runs_file():
    """We suppress that call's errors, so nothing else would show that it is gone."""
    assert list(inspect.signature(ServiceConnection.inform_finish).parameters) == ["self", "run_id"]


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


def test_a_pool_still_keeps_the_lock_that_its_idle_workers_wait_for():
    assert "inqueue._rlock.acquire()" in inspect.getsource(multiprocessing.pool.Pool._help_stuff_finish)
    assert "with self._rlock:" in inspect.getsource(multiprocessing.queues.SimpleQueue.get)


def test_wandb_still_has_the_faults_that_we_work_around(tmp_path):
    script = """
        import os, pathlib, wandb
        run = wandb.init(dir="elsewhere")
        run.config["late"] = 1
        pathlib.Path("xgboost.py").touch()
        if os.fork() == 0:
            try:
                import xgboost
            except Exception as error:
                print("found", type(error).__name__)
            attached = wandb._attach(run.id)
            print("found", "elsewhere" in attached.dir, "late" in attached.config, attached._out_redir, flush=True)
            os._exit(0)
        os.wait()
    """
    # From Python 3.12, the parent's warning about fork() would land amid the child's lines.
    output = Job(tmp_path, textwrap.dedent(script), prefix=["-Wignore::DeprecationWarning", "-c"]).wait().output
    assert [line for line in output.splitlines() if line.startswith("found")] == [
        "found ForkedError",
        "found False False None",
    ]
    assert "timeout=None" in inspect.getsource(wandb.Run.status)


def test_every_way_of_finishing_a_run_reaches_us(here):
    for finish in (lambda run: run.finish(), lambda run: run.__exit__(None, None, None), lambda run: wandb.teardown()):
        logger = XlaSafeWandbLogger()
        finish(logger.experiment)
        assert logger._session.state.is_over


@pytest.mark.xla
def test_torch_xla_still_needs_our_precautions(tmp_path):
    script = """
        import torch, torch_xla
        from lightning_wandb_xla.upstream import xla_tensors
        total = torch.tensor(2.0, device="xla") * 2
        torch_xla.sync(wait=True)
        clone = total.clone()
        pending = torch_xla._XLAC._check_tensor_need_materialization([clone])
        print("found", xla_tensors.is_computed(total), xla_tensors.is_computed(clone), pending)
        other = total * 2
        kinds = {xla_tensors.kind(one) for one in (other, other.int(), other.expand(2), total)}
        print("found", [xla_tensors.are_same(other, one) for one in (other.clone(), total * 2)], len(kinds))
        old = xla_tensors.unwrapped(total)
        total += 3
        torch_xla.sync(wait=True)
        try:
            xla_tensors.read([old])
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
    patched = (patches.SYNC, patches.PARTIAL_SYNC, patches.COMPILED_STEP, patches.CLEAR_PENDING)
    assert called == {patch.path.removeprefix("_XLAC.") for patch in patched}


def test_the_marks_of_sharded_parameters():
    from torch.distributed.fsdp import _common_utils, _flat_param
    from torch.distributed.tensor import DTensor

    assert hasattr(DTensor, "placements") and not hasattr(torch.Tensor, "placements")
    assert _common_utils.FSDP_FLATTENED == "_fsdp_flattened" and "_is_flat_param" in inspect.getsource(_flat_param)


@pytest.mark.xla
def test_accelerate_empties_the_environment_unless_we_stop_it(here):
    import torch_xla  # noqa: F401 (we patch only where it is in use)
    from accelerate.utils import dataclasses, environment

    from lightning_wandb_xla.accelerate import XlaSafeWandbTracker

    assert "from .environment import clear_environment" in inspect.getsource(dataclasses.KwargsHandler.to_kwargs)
    assert "os.environ.clear()" in inspect.getsource(environment.clear_environment)
    XlaSafeWandbTracker(eager=False)
    with mock.patch.dict(os.environ, ACCELERATE_TEST="1"):
        with environment.clear_environment():
            assert "WANDB_MODE" in os.environ and "ACCELERATE_TEST" not in os.environ
        assert "ACCELERATE_TEST" in os.environ


def test_names_that_lightning_changes_reach_the_run(here, monkeypatch):
    """As if a later release had renamed the keys that it adds."""

    def renamed(owner, old, new):
        names = {}
        exec(
            textwrap.dedent(inspect.getsource(owner.log_metrics)).replace(old, new),
            vars(inspect.getmodule(owner)),
            names,
        )
        return names["log_metrics"]

    monkeypatch.setattr(WandbLogger, "log_metrics", renamed(WandbLogger, "trainer/global_step", "the_step"))
    with XlaSafeWandbLogger() as logger:
        logger.log_metrics({"a": 1}, 7)
        connector = common.trainer(logger)._logger_connector
        row = lightning_metrics.take_row(renamed(type(connector), '"epoch"', '"round"'), connector, {"a": 1}, None)
    assert read_run(here).series("a", "the_step") == [(7, 1)] and row == ({"a": 1, "round": 0}, 0)


def test_torch_still_counts_the_frames_that_it_has_compiled():
    from torch._dynamo import convert_frame

    before = convert_frame.FRAME_COUNTER
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert before < convert_frame.FRAME_COUNTER and upstream_torch.has_compiled()


def test_a_mode_can_still_be_slipped_in_below_the_scripts_own():
    ours, theirs, seen = torch.overrides.BaseTorchFunctionMode(), torch.overrides.BaseTorchFunctionMode(), []
    with theirs:
        upstream_torch.change_modes(lambda modes: [ours, *modes])
    upstream_torch.change_modes(lambda modes: seen.extend(modes) or [])
    assert seen == [ours]


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_save_checkpoint"])
def test_a_stack_still_shows_which_hook_lightning_has_called(here, hook):
    stacks = []
    callback = common.L.pytorch.callbacks.LambdaCallback(**{hook: lambda *_: stacks.append(sys._getframe(1))})
    common.trainer(False, callbacks=[callback], enable_checkpointing=True).fit(common.Regression())
    inside = places.Frame("/lib/site-packages/other/callback.py", 1, f"Other.{hook}")
    assert places.place((inside, *places.stack_of(stacks[0]))) == f"the hook Other.{hook} (callback.py:1)"


@pytest.mark.xla
def test_xla_fsdp_still_has_what_tells_us_of_its_shards():
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    source = inspect.getsource(XlaFullyShardedDataParallel)
    names = ("self.sharded_params", "p_shard._orig_size", "p_shard._orig_name", "self.sharding_groups", "self.rank")
    assert [name for name in names if f"{name} = " not in source] == []


def test_a_store_still_has_the_calls_that_we_make():
    assert all(hasattr(torch.distributed.Store, name) for name in ("clone", "append", "multi_get", "compare_set"))
