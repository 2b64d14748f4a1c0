"""Each test fails when upstream changes what one of our patches relies on, or mends what it works around.

The rank and the launcher's results are pinned in ``test_emulator.py``, where a job runs without our patches.
"""

import importlib
import inspect
import multiprocessing.pool
import multiprocessing.queues
import os
import textwrap
from unittest import mock

import pytest
import torch
import wandb
from harness import Job
from internals import session_of
from lightning.pytorch.loggers import WandbLogger
from wandb.sdk.lib.service.service_connection import ServiceConnection

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client.rows import STEP_KEY

TRAINERS, FABRICS = ("lightning.pytorch", "pytorch_lightning"), ("lightning.fabric", "lightning_fabric")
LOGGING = "trainer.connectors.logger_connector"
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
    (TRAINERS, f"{LOGGING}.result", "_ResultCollection.update_metrics", "self key value", "self[key]"),
    (FABRICS, "fabric", "Fabric._wrap_and_launch", "self to_run", "launcher.launch(to_run"),
    (FABRICS, "fabric", "Fabric.save", "self path state filter", "save_checkpoint("),
    (FABRICS, "fabric", "Fabric.load", "self path state", "return remainder"),
    (FABRICS, "fabric", "Fabric.setup_module", "self module", "self._models_setup += 1\n        return module"),
    (TRAINERS, SIGNALS, "_SignalConnector._slurm_sigusr_handler_fn", "self signum", '"scontrol", "requeue"'),
]


@pytest.mark.parametrize(("packages", "module", "path", "parameters", "source"), PATCHED, ids=[p[2] for p in PATCHED])
def test_what_we_patch_in_lightning(packages, module, path, parameters, source):
    for package in packages:
        function = importlib.import_module(f"{package}.{module}")
        for name in path.split("."):
            function = getattr(function, name)
        assert " ".join(inspect.signature(function).parameters).startswith(parameters)
        assert source in inspect.getsource(function)


def test_wandb_can_still_be_told_to_close_a_runs_file():
    """We suppress that call's errors, so nothing else would show that it is gone."""
    assert list(inspect.signature(ServiceConnection.inform_finish).parameters) == ["self", "run_id"]


def test_a_pools_worker_still_waits_for_its_task_where_we_look_for_it():
    assert "task = get()" in inspect.getsource(multiprocessing.pool.worker)
    assert inspect.getfile(multiprocessing.queues.SimpleQueue.get).endswith("multiprocessing/queues.py")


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
        assert session_of(logger).lifecycle.is_over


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


def test_the_stock_logger_still_puts_the_step_under_our_key():
    logger = WandbLogger(experiment=(run := mock.Mock()))
    logger.log_metrics({}, 7)
    assert run.log.mock_calls == [mock.call({STEP_KEY: 7})]


def test_wandb_still_lets_us_ask_the_server_through_its_service():
    """We suppress that call's errors too."""
    from wandb.apis.public.service_api import ServiceApi

    assert list(inspect.signature(ServiceApi.execute_graphql).parameters)[:4] == [
        "self",
        "query",
        "variables",
        "timeout",
    ]


def test_a_store_still_has_the_calls_that_we_make():
    assert all(hasattr(torch.distributed.Store, name) for name in ("clone", "append", "multi_get", "compare_set"))
