"""``stall_timeout``, on planted faults. A busy machine may add a report of its own, so each test looks for its one."""

import os
import re
import signal
import threading
import time

import common
import psutil
import pytest
import torch
from harness import Job, free_port, until, xla
from internals import session_of
from lightning.pytorch.callbacks import LambdaCallback
from reports import alerts
from stalled import TIMEOUT

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.accelerate import XlaSafeWandbTracker
from lightning_wandb_xla.job.job import Job as SharedJob
from lightning_wandb_xla.stalls import heartbeat, watchdog
from lightning_wandb_xla.testing import read_run, reader
from lightning_wandb_xla.util.timeouts import timeouts

slow = pytest.mark.slow


def verdict_of(job, fault):
    """What is printed of the line at which the fault stops its core."""
    line = job.await_note(fault)[0]["line"]
    pattern = rf"Stalled: (.*stalled\.py:{line}\b.*)\. No step had ended for \d+ s"
    return until(lambda: re.search(pattern, job.output), 40)[1], f"stalled.py:{line}"


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_process_that_has_gone_silent_is_not_taken_to_compile_still(tmp_path, monkeypatch, is_silent):
    ticked_at = time.monotonic() + (-1 if is_silent else 60)
    beat = heartbeat.Heartbeat(0, os.getpid(), 0, 1, 0, is_compiling=True, ticked_at=ticked_at)
    (tmp_path / "heartbeat-0").write_bytes(heartbeat.LAYOUT.pack(*beat))
    monkeypatch.setattr(timeouts, "stack", 0)
    (found,) = watchdog._locate(SharedJob(str(tmp_path), None), [beat])
    assert (found.is_compiling, bool(found.pid_holding_gil)) == (not is_silent, is_silent)


def reports(run):
    assert "stall.txt" in run.files
    return re.split(r"\n\n\n", (run.path / "files/stall.txt").read_text())


@pytest.mark.parametrize(("setup", "layout", "last"), [xla("tpu", "2x2", 3), pytest.param("ddp", None, 1, marks=slow)])
def test_a_core_that_sleeps_and_one_that_holds_the_gil_are_named(tmp_path, setup, layout, last):
    job = Job(tmp_path, "stalled.py", setup, "sleep", "gil", layout=layout)
    asleep, place = verdict_of(job, "sleep")
    others = "the other 3 wait" if layout else "core 0 waits"
    assert asleep.startswith(f"core {last} is behind: it is at step 2, in {place}; {others} in a collective at step")
    job.tell("sleep")
    holding, place = verdict_of(job, "gil")
    assert re.match(rf"cores? 0(, 1)? (is|are) behind: (it is|they are) at steps? 4( to 5)?, in {place}", holding)
    (tmp_path / "gil").write_text("go")
    run = job.wait().run()
    assert (run.series("tag"), run.tags, run.name, run.exit_code) == (common.tags(8), ["mine", "stalled"], "renamed", 0)
    verdicts = [report.partition("\n")[0] for report in reports(run)]
    assert verdicts[::-1] == alerts(run) and verdicts.index(holding) < verdicts.index(asleep)
    report = reports(run)[verdicts.index(asleep)]
    assert f"\ncore {last} at step 2\n" in report and 'pause("sleep")' in report
    headings = " ".join(
        re.findall(r"(?m)^core \d at step \d.*", report)
    )  # where a sync waits is the CPU client's choice
    assert sorted(re.findall(r"core (\d)", headings)) == [str(core) for core in range(last + 1)]
    until(lambda: not job.processes(), 10)


@pytest.mark.xla
def test_a_core_that_skips_a_collective_is_named(tmp_path):
    job = Job(tmp_path, "stalled.py", "tpu", "skip", layout="1x4")
    verdict, place = verdict_of(job, "skip")
    assert verdict.startswith(f"core 3 may have skipped a collective: it is at step 7, in {place}; the other 3 wait in")
    job.tell("skip")
    run = job.wait(1).run()
    assert (run.name, set(run.tags)) == ("renamed", {"mine", "stalled", "failed"}) and "CollectiveError" in job.output


@slow
@pytest.mark.xla
def test_on_a_pod_the_other_host_reports_in_a_run_of_its_own(tmp_path):
    job = Job(tmp_path, "stalled.py", "tpu", "sleep", layout="1x2", hosts=2)
    verdict, place = verdict_of(job, "sleep")
    assert verdict.startswith(f"core 3 is behind: it is at step 2, in {place}; core 2 waits in a collective")
    until(lambda: re.search("cores 0, 1 wait in a collective at step .* is on another host", job.output))
    job.tell("sleep")
    main, others = job.wait().run("host0"), reader.read_runs(tmp_path / "host1")
    assert main.series("tag") == common.tags(8) and "stalled" in main.tags
    assert {(other.id, other.group, other.exit_code) for other in others} == {(f"{main.id}-host1", main.group, 0)}
    assert any(verdict in alerts(other) and "stalled" in other.tags and reports(other) for other in others)


@slow
@pytest.mark.parametrize("way", ["fabric", "accelerate"])
@pytest.mark.parametrize(("setup", "layout"), [xla("tpu", "2x1"), ("ddp", None)])
def test_fabric_and_accelerate_have_both_options(tmp_path, way, setup, layout):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    prefix = torchrun if (way, setup) == ("accelerate", "ddp") else ()
    job = Job(
        tmp_path, "stalled.py", setup, way, layout=layout, prefix=prefix, env={"USE_TORCH_XLA": "0"} if prefix else {}
    )
    verdict, place = verdict_of(job, "sleep")
    assert verdict.startswith(f"core 1 is behind: it is at step 2, in {place}; core 0 waits in a collective")
    job.tell("sleep")
    run = job.wait().run()
    assert [row["tag"] for row in run.history] == [0, 100, 200, 300] and verdict in alerts(run)
    assert max(row.get("health/step_time", 0) for row in run.history) > 2
    assert {"logs/core-0.log", "logs/core-1.log"} <= set(run.files)


@slow
@pytest.mark.xla
def test_a_long_compile_is_no_stall_even_after_reads_of_a_sharded_tensor(tmp_path):
    job = Job(tmp_path, "stalled.py", "tpu", "compile", layout="2x1")
    until(lambda: re.search(r"core 0 is compiling, at step \d+, in stalled.py:\d+; a long compile is no", job.output))
    job.tell("compile")
    job.wait()
    assert job.note("counters")["unfinished"] < 0
    assert (job.run().tags, alerts(job.run()), "Stalled" in job.output) == ([], [], False)


@slow
def test_a_suspended_job_is_not_stalled_and_is_watched_again_afterwards(tmp_path):
    job = Job(tmp_path, "stalled.py", "cpu", "suspended", "sleep")
    job.await_note("suspended")
    until(lambda: job.notes("watchdog"))
    os.kill(job.process.pid, signal.SIGSTOP)
    time.sleep(2 * TIMEOUT)
    os.kill(job.process.pid, signal.SIGCONT)
    job.tell("suspended")
    verdict, _ = verdict_of(job, "sleep")
    job.tell("sleep")
    assert alerts(job.wait().run()) == [verdict]


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=slow)])
def test_a_job_that_waits_for_its_ranks_says_how_many_have_arrived(tmp_path, strategy):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NODE_RANK": "0", "TMPDIR": str(tmp_path)}
    arguments = ["--setup", strategy, "--trainer", '{"num_nodes": 2}', "--logger", '{"stall_timeout": 3}']
    job = Job(tmp_path, "fit.py", *arguments, env=env)
    until(lambda: any("2 of 4 ranks have arrived" in file.read_text() for file in tmp_path.glob("**/files/stall.txt")))
    assert "Stalled: the job has not started: 2 of 4 ranks have arrived at 127.0.0.1" in job.output
    job.kill()


@slow
def test_a_report_on_a_slow_start_does_not_hide_that_ranks_are_missing(tmp_path):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NODE_RANK": "0", "TMPDIR": str(tmp_path)}
    job = Job(tmp_path, "stalled.py", "ddp", "late", env=env)
    verdict, _ = verdict_of(job, "late")
    assert verdict.startswith("the job has not started: no core has arrived")
    job.tell("late")
    until(lambda: "Stalled: the job has not started: 1 of 2 ranks has arrived" in job.output, 60)
    job.kill()


def test_ranks_that_all_find_no_one_make_no_progress(tmp_path):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NODE_RANK": "1", "TMPDIR": str(tmp_path)}
    arguments = ["--setup", "ddp_fork", "--trainer", '{"num_nodes": 2}', "--logger", '{"stall_timeout": 2}']
    job = Job(tmp_path, "fit.py", *arguments, env=env)
    until(lambda: re.search("Stalled: the job has not started: rank [23] of 4 finds no one at 127.0.0.1", job.output))
    job.kill()


def test_the_watchdog_is_small_has_no_torch_and_hides_the_key(here, capfd):
    def loaded_and_size():
        (found,) = [one for one in psutil.Process().children() if watchdog.__name__ in one.cmdline()]
        return "".join(one.path for one in found.memory_maps()), found.memory_info().rss >> 20

    def stall(*args):
        folder = session_of(logger).job.folder
        until(lambda: folder.read("stalls") and not folder.read(watchdog.BUSY))  # abc123abc123abc123abc123
        assert "<hidden>" in folder.read("stalls")[0]
        seen.append(loaded_and_size())

    seen = []
    with XlaSafeWandbLogger(stall_timeout=0.5, settings={"api_key": "abc123" * 4}) as logger:
        common.trainer(logger, callbacks=[LambdaCallback(on_train_start=stall)]).fit(common.Regression())
    ((libraries, megabytes),) = seen
    assert "pydantic_core" in libraries and "torch" not in libraries and megabytes < 200  # the first is wandb's
    assert "stalled" in read_run(here).tags and "Stalled: " in capfd.readouterr().err


@slow
def test_every_new_stall_is_reported_and_the_run_keeps_the_last_few(online, capfd):
    def stall(trainer, *args):
        """Each step pauses in a file of its own."""
        name = f"step{trainer.global_step}.py"
        folder = session_of(logger).job.folder
        is_reported = lambda: name in str(folder.read("stalls")) and not folder.read(watchdog.BUSY)  # noqa: E731
        exec(compile("while not done(): sleep(0.5)", name, "exec"), {"done": is_reported, "sleep": time.sleep})

    with XlaSafeWandbLogger(stall_timeout=0.3) as logger:
        pauses = LambdaCallback(on_train_batch_end=stall)
        common.trainer(logger, max_epochs=2, callbacks=[pauses]).fit(common.Regression())
    (run,) = online.runs
    assert capfd.readouterr().err.count("Stalled: ") >= 8 > len(reports(read_run("."))) == watchdog.KEPT_REPORTS
    assert any("step8.py" in report for report in reports(read_run(".")))
    assert ("stall.txt" in run.files, run.tags, run.series("tag")) == (True, ["stalled"], common.tags(8))


def test_a_long_validation_and_the_time_between_stages_raise_no_alarm(here):
    """Each outlasts the timeout."""
    before = set(threading.enumerate())
    with XlaSafeWandbLogger(stall_timeout=2) as logger:
        slowly = LambdaCallback(on_validation_batch_start=lambda *args: time.sleep(0.1))
        batches = [(torch.ones(1, 4), torch.ones(1, 1))] * 30
        model = common.Regression()
        model.val_dataloader = lambda: iter(batches)
        common.trainer(logger, callbacks=[slowly]).fit(model)
        time.sleep(3)
    assert (read_run(here).tags, "stall.txt" in read_run(here).files, alerts(read_run(here))) == ([], False, [])
    until(lambda: not any(one.name == "lightning-wandb-xla" for one in set(threading.enumerate()) - before), 10)


@pytest.mark.parametrize("kind", [XlaSafeWandbLogger, XlaSafeWandbTracker])
@pytest.mark.parametrize(
    "wrong",
    [*({"stall_timeout": value} for value in (0, -1, "10m", True, float("nan"), float("inf"))), {"health": "no"}],
)
def test_a_bad_value_is_refused_before_a_run_exists(here, kind, wrong):
    ((name, value),) = wrong.items()
    with pytest.raises(ValueError, match=f"{name} .*cannot be {value!r}. Give"):
        kind(project="p", **wrong)
    assert list(here.iterdir()) == []
