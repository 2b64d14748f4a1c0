"""The server is down, or wandb's own service dies."""

import json
import re
import time
from pathlib import Path

import common
import numpy as np
import psutil
import pytest
import wandb
from harness import STEP, Job, until

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.client import service
from lightning_wandb_xla.testing import LocalServer, read_run
from lightning_wandb_xla.testing import server as server_module
from lightning_wandb_xla.util.log import LoggingWarning
from lightning_wandb_xla.util.timeouts import timeouts


def paused(folder, *args, **kwargs):
    job = Job(folder, "fit.py", "--fault", "pause", *args, **kwargs)
    job.await_note("paused")
    return job


@pytest.mark.parametrize(
    "seconds", [pytest.param(5, marks=pytest.mark.slow), pytest.param(60, marks=pytest.mark.release)]
)
def test_training_goes_on_while_the_server_is_down(tmp_path, server, seconds):
    job = paused(tmp_path, "--epochs", 25, "--patience", 200, env=server.env)
    server.down, since = True, time.monotonic()
    job.tell("go")
    job.await_note("launcher")  # all of the training, without the server
    time.sleep(max(0, since + seconds - time.monotonic()))
    assert len(server.runs[0].series("tag")) <= 2
    server.down = False
    job.wait()
    assert server.runs[0].series("tag") == common.tags(100) and server.runs[0].exit_code == 0
    assert job.warnings == []


def test_exit_is_bounded_if_the_server_stays_down(tmp_path, server):
    job = paused(tmp_path, "--patience", 2, env=server.env)
    server.down = True
    job.tell("go")
    run = job.wait(seconds=40).run()
    assert f"run: wandb sync {run.path}" in job.output and "Traceback" not in job.output
    assert run.series("tag") == common.tags(4) and run.exit_code == 0
    until(lambda: not job.processes(), 10)


@pytest.mark.parametrize("setup", ["cpu", "ddp_fork"])
def test_training_outlives_the_service_and_later_rows_are_kept(tmp_path, server, setup):
    job = paused(tmp_path, "--setup", setup, "--then", "test", env=server.env)
    (core,) = (process for process in job.processes() if process.name() == "wandb-core")
    core.kill()
    until(lambda: core not in job.processes())
    job.tell("go")
    job.wait()
    (kept,) = re.findall(r"wandb's service has died.* kept in (\S+)", job.output)
    with open(kept) as file:
        rows = [json.loads(line) for line in file]
    assert [(row[STEP], row["tag"]) for row in rows if "tag" in row][-2:] == common.tags([2, 3])
    assert any("test" in row for row in rows)
    counts = [
        int(re.search(r"did not reach the run: (\d+) because wandb's service", text)[1]) for text in job.warnings[1:]
    ]
    assert sum(counts) == len(rows) and "Traceback" not in job.output


def test_nothing_is_sent_to_a_service_that_we_ended(tmp_path):
    """wandb has a thread that tells its service of each collected object, whenever the collector gets to it."""
    job = Job(tmp_path, "discarded_service.py").wait()
    assert "Traceback" not in job.output


@pytest.mark.filterwarnings("ignore:.*Later scalar rows are kept in")  # from the stuck send, once the service is ended
def test_every_wait_on_a_frozen_service_has_a_bound(here, monkeypatch, capsys):
    for name in ("unresponsive", "keep_pace", "slow_call", "upload"):
        monkeypatch.setattr(timeouts, name, 0.2)
    logger = XlaSafeWandbLogger(log_model="all")
    run = logger.experiment
    psutil.Process(service.connection()._proc._process.pid).suspend()
    with pytest.warns(LoggingWarning) as caught:
        for step in range(50):  # enough to fill the socket
            logger.log_metrics({"text": "x" * 100_000}, step)
        logger.log_image("image", [np.zeros((4, 4, 3), "uint8")])
        logger.log_table("table", ["a"], [[1]])
        logger.log_hyperparams({"a": 1})
        run.summary["best"] = 1
        assert run.summary.get("best") is None
        common.trainer(logger, enable_checkpointing=True).fit(common.Regression())
        logger.finish()
    assert any(f"wandb sync {Path(run.dir).parent}" in str(one.message) for one in caught)
    assert "Rows that did not reach the run" in capsys.readouterr().err
    monkeypatch.undo()
    with XlaSafeWandbLogger(save_dir=here / "next") as logger:
        logger.log_metrics({"a": 1}, 0)
    assert read_run(here / "next").series("a") == [(0, 1)]


def test_a_rate_limit_is_waited_out(online, monkeypatch):
    answer, refused = server_module._Handler.do_POST, []

    def refuse_once(handler):
        if refused or not handler.path.endswith("/file_stream"):
            return answer(handler)
        refused.append(handler.rfile.read(int(handler.headers["Content-Length"])))
        handler.send_response(429)
        handler.send_header("Retry-After", "8")
        handler.send_header("Content-Length", "0")
        handler.end_headers()

    monkeypatch.setattr(timeouts, "upload", 3)
    monkeypatch.setattr(server_module._Handler, "do_POST", refuse_once)
    with XlaSafeWandbLogger() as logger:
        logger.log_metrics({"a": 1}, 0)
    assert refused and (online.runs[0].series("a"), online.runs[0].exit_code) == ([(0, 1)], 0)


def test_giving_up_on_our_upload_does_not_cost_another_run(online, monkeypatch):
    monkeypatch.setattr(timeouts, "upload", 3)
    with LocalServer() as healthy:
        theirs = wandb.init(reinit="create_new", settings={"base_url": healthy.url, "api_key": "0" * 40})
        with (
            pytest.warns(LoggingWarning, match="not fully uploaded"),
            XlaSafeWandbLogger(settings={"base_url": online.url}),
        ):
            online.down = True
        theirs.log({"a": 1})
        wandb.teardown()
        assert [(run.series("a", "_step"), run.exit_code) for run in healthy.runs] == [([(0, 1)], 0)]


@pytest.mark.timeout(60)
def test_teardown_does_not_wait_for_a_service_that_has_an_abandoned_run(online, monkeypatch):
    """A service that is answering such a run can miss the request to end. A frozen one always does."""
    monkeypatch.setattr(timeouts, "upload", 0.2)
    teardown = wandb.teardown
    with pytest.warns(LoggingWarning, match="not fully uploaded"), XlaSafeWandbLogger() as logger:
        logger.log_metrics({"a": 1}, 0)
        online.down = True
    process = psutil.Process(service.connection()._proc._process.pid)
    process.suspend()
    wandb.teardown()
    process.wait(30)
    assert wandb.teardown is teardown
