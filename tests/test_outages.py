"""The server is down, or wandb's own service dies."""

import json
import re
import time

import common
import pytest
from harness import STEP, Job, until


def paused(folder, *args, **kwargs):
    job = Job(folder, "fit.py", "--fault", "pause", *args, **kwargs)
    job.await_note("paused")
    return job


def test_training_goes_on_while_the_server_is_down_for_a_minute(tmp_path, server):
    job = paused(tmp_path, "--epochs", 25, "--patience", 200, env=server.env)
    server.down, since = True, time.monotonic()
    job.tell("go")
    job.await_note("launcher")  # all of the training, without the server
    time.sleep(max(0, since + 60 - time.monotonic()))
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
    (service,) = (process for process in job.processes() if process.name() == "wandb-core")
    service.kill()
    until(lambda: service not in job.processes())
    job.tell("go")
    job.wait()
    (kept,) = re.findall(r"wandb's service has died.* kept in (\S+)", job.output)
    with open(kept) as file:
        rows = [json.loads(line) for line in file]
    assert [(row[STEP], row["tag"]) for row in rows if "tag" in row][-2:] == common.tags([2, 3])
    assert any("test" in row for row in rows)
    assert len(job.warnings) == 1 and "Traceback" not in job.output


def test_nothing_is_sent_to_a_service_that_we_ended(tmp_path):
    """wandb has a thread that tells its service of each collected object, whenever the collector gets to it."""
    job = Job(tmp_path, "discarded_service.py").wait()
    assert "Traceback" not in job.output
