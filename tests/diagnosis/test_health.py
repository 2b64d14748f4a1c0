"""``health=True``, on planted faults."""

import logging
import re
import statistics
import threading

import common
import pytest
import rich
import rich.logging
import rich.panel
import rich.table
from harness import Job, without_times
from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar
from reports import said

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.health import logs
from lightning_wandb_xla.testing import read_run

KEYS = ["step_time", "input_wait", "slowest_core", "compiles", "cpu_fallbacks", "blocking_reads"]
DELAY = 0.2


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    faults = ["off", "healthy", "straggler", "loader", "shapes", "fallback", "reads", "rare rows", "failing"]
    return Job(tmp_path_factory.mktemp("job"), "unhealthy.py", "tpu", *faults, layout="2x1").wait()


def values(run, key):
    return [row[f"health/{key}"] for row in run.history if f"health/{key}" in row]


def typical(job, fault, key):
    return statistics.median_low(values(job.run(fault), key))


def log_of(run, core):
    assert f"logs/core-{core}.log" in run.files
    return (run.path / f"files/logs/core-{core}.log").read_text()


@pytest.mark.xla
@pytest.mark.slow
def test_a_healthy_job_raises_no_alarm_and_keeps_its_rows_and_steps(job):
    off, run = job.run("off"), job.run("healthy")
    own = [{key: row[key] for key in row if not key.startswith("health/")} for row in without_times(run.history)]
    assert own == without_times(off.history) and (said(job, "healthy"), run.tags) == ([], [])
    assert [len(values(run, key)) for key in KEYS] == [16] * 6 and not values(off, "step_time")
    assert set(values(run, "blocking_reads")) == set(values(run, "cpu_fallbacks")) == {0}
    assert len(set(values(run, "compiles")[8:])) == 1 and not any(name.startswith("logs/") for name in off.files)


@pytest.mark.xla
@pytest.mark.slow
def test_a_slow_core_and_a_slow_loader_are_told_apart(job):
    assert typical(job, "straggler", "slowest_core") == 1 and typical(job, "straggler", "input_wait") < DELAY / 4
    assert statistics.mean(values(job.run("loader"), "input_wait")) > DELAY / 4
    assert statistics.mean(values(job.run("loader"), "step_time")) > DELAY * 0.9
    (warning,) = said(job, "loader")
    assert re.match(r"Training waits for the data loader for \d\d%", warning) and said(job, "straggler") == []


@pytest.mark.xla
@pytest.mark.slow
def test_a_quick_core_is_not_charged_for_the_time_that_our_reads_wait_for_the_slow_one(job):
    *_, upper_quartile = statistics.quantiles(note["lead_time"] for note in job.notes("quick core"))
    assert upper_quartile < DELAY * 0.75


@pytest.mark.xla
@pytest.mark.slow
def test_shapes_that_change_get_one_warning_with_the_line(job):
    (warning,) = said(job, "shapes")
    assert re.search(r"recompiling in training .*: unhealthy.py:\d+ gave repeat the arguments", warning)
    assert values(job.run("shapes"), "compiles")[-1] >= 15


@pytest.mark.xla
@pytest.mark.slow
def test_an_operation_that_falls_back_is_named_once(job):
    (warning,) = said(job, "fallback")
    assert re.match(r"unhealthy.py:\d+ .*: aten::_unique2 falls back to the CPU", warning)
    assert typical(job, "fallback", "cpu_fallbacks") == 1


@pytest.mark.xla
@pytest.mark.slow
def test_the_scripts_own_reads_are_counted(job):
    assert typical(job, "reads", "blocking_reads") == 2
    (warning,) = said(job, "reads")
    assert re.match(r"unhealthy.py:\d+ reads a tensor in most steps of training", warning)


@pytest.mark.xla
@pytest.mark.slow
def test_validations_reads_are_not_charged_to_training(job):
    assert values(job.run("rare rows"), "blocking_reads") == [0] * 4


@pytest.mark.xla
@pytest.mark.slow
def test_an_error_on_another_core_reaches_the_run(job):
    run = job.run("failing")
    assert "out 1\nerror 1\n" in log_of(run, 1) and log_of(run, 1).endswith("ValueError: only on core 1\n")
    assert "out 1" not in log_of(run, 0) and "out 0\nerror 0\n" in log_of(run, 0)


@pytest.mark.xla
@pytest.mark.slow
def test_on_a_pod_each_host_keeps_its_threads_logs_and_its_health(tmp_path):
    job = Job(tmp_path, "unhealthy.py", "tpu", "healthy", layout="1x2", hosts=2).wait()
    main, other = job.run("host0"), job.run("host1")
    for core, run in enumerate([main, main, other, other]):
        assert re.findall(r"(?:out|error) \d", log_of(run, core)) == [f"out {core}", f"error {core}"]
    assert len(values(main, "step_time")) == len(values(other, "step_time")) == 16 and job.warnings == []
    assert set(values(other, "slowest_core")) <= {2, 3} and (other.group, other.exit_code) == (main.group, 0)


def test_under_ddp(tmp_path):
    job = Job(tmp_path, "unhealthy.py", "ddp_fork", "straggler", "failing").wait()
    assert typical(job, "straggler", "slowest_core") == 1 and typical(job, "straggler", "step_time") > DELAY * 0.9
    assert values(job.run("straggler"), "compiles") == []
    assert log_of(job.run("failing"), 1).endswith("ValueError: only on core 1\n")
    assert job.run("failing").summary["failure"].startswith("core 1: ValueError: only on core 1 (at unhealthy.py:")


def test_a_log_reaches_the_run_if_the_writer_dies_while_saving_it(tmp_path):
    job = Job(tmp_path, "unhealthy.py", "ddp_fork", "killed").wait()
    assert "out 0\n" in log_of(job.run("killed"), 0)
    assert job.run("killed").summary["failure"].endswith("died of SIGKILL, so the host may have run out of memory")


def test_a_log_has_what_is_printed_beside_a_rich_bar_on_a_terminal(here, monkeypatch):
    monkeypatch.setattr(rich, "_console", None)
    bar = RichProgressBar(console_kwargs={"force_terminal": True, "force_interactive": True})
    talk = LambdaCallback(on_train_batch_end=lambda trainer, *args: print(f"step {trainer.global_step}"))
    with XlaSafeWandbLogger(health=True) as logger:
        common.trainer(logger, callbacks=[bar, talk], enable_progress_bar=True).fit(common.Regression())
    assert re.findall(r"step \d", log_of(read_run(here), 0)) == [f"step {step}" for step in range(1, 5)]


def test_a_log_is_bounded_and_holds_no_key(here, monkeypatch):
    class Talkative(common.Regression):
        def on_train_start(self):
            for line in range(2000):
                print(f"line {line}")
            print("\ra progress bar", end="")
            print("5ec2e7" * 7)

    monkeypatch.setattr(logs, "LIMIT", 1000)
    with XlaSafeWandbLogger(health=True, settings={"api_key": "5ec2e7" * 7, "console": "off"}) as logger:
        common.trainer(logger).fit(Talkative())
    text = log_of(read_run(here), 0)
    assert text.startswith("[earlier output was cut]\nline ") and "line 1999\n<hidden>\n" in text and len(text) <= 1000


def test_a_log_has_no_terminal_codes_and_no_part_of_a_key_that_rich_has_folded(here, monkeypatch):
    key = "wandb_v1_" + "".join(f"{number}xQ" for number in range(100, 116))

    def talk(*args):
        console = rich.console.Console(width=60, force_terminal=True)
        console.print({"api_key": key}, rich.panel.Panel(key), "[link=https://example.com][red]a link[/][/]")
        (table := rich.table.Table("name", "value")).add_row("cut", key)
        console.print(table)
        rich.logging.RichHandler(console=console).emit(logging.makeLogRecord({"msg": key, "levelname": "INFO"}))

    monkeypatch.setenv("WANDB_API_KEY", key)
    with XlaSafeWandbLogger(health=True) as logger:
        common.trainer(logger, callbacks=[LambdaCallback(on_train_start=talk)]).fit(common.Regression())
    text = log_of(read_run(here), 0)
    assert "\x1b" not in text and "a link" in text and "example.com" not in text and text.count("<hidden>") >= 4
    assert len(re.findall(r"\dxQ", text)) <= 2  # the ends of two lines that are too short to be told from other text


def test_trials_on_threads_each_keep_their_own_log(here):
    meeting = threading.Barrier(2, timeout=60)

    def trial(name):
        def talk(*args):
            meeting.wait(), print(f"this is {name}"), meeting.wait()

        with XlaSafeWandbLogger(save_dir=name, health=True) as logger:
            common.trainer(logger, callbacks=[LambdaCallback(on_train_start=talk)]).fit(common.Regression())

    threads = [threading.Thread(target=trial, args=(name,)) for name in "ab"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [re.findall("this is (.)", log_of(read_run(name), 0)) for name in "ab"] == [["a"], ["b"]]
