"""``stall_timeout``, on planted faults. A busy machine may add a report of its own, so each test looks for its one."""

import re
import threading
import time

import common
import pytest
import torch
from harness import ROOT, Job, free_port, until, xla
from lightning.pytorch.callbacks import LambdaCallback

from lightning_wandb_xla import XlaSafeWandbLogger, deadline
from lightning_wandb_xla.accelerate import XlaSafeWandbTracker
from lightning_wandb_xla.features.monitor import watchdog
from lightning_wandb_xla.features.monitor.beats import Beat
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.testing import read_run, reader

slow = pytest.mark.slow


def verdict_of(job, fault):
    """What is printed of the line at which the fault stops its core."""
    line = job.await_note(fault)[0]["line"]
    pattern = rf"Stalled: (.*stalled\.py:{line}\b.*)\. No step had ended for \d+ s"
    return until(lambda: re.search(pattern, job.output), 40)[1], f"stalled.py:{line}"


def reports(run):
    assert "stall.txt" in run.files
    return re.split(r"\n\n\n", (run.path / "files/stall.txt").read_text())


def alerts(run):
    return [one.alert.text for one in reader._records(next(run.path.glob("*.wandb"))) if one.HasField("alert")]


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
def test_a_long_compile_is_called_a_compile(tmp_path):
    run = Job(tmp_path, "stalled.py", "tpu", "compile", layout="1x1").wait().run()
    assert re.match(r"core 0 is compiling, at step \d+, in stalled.py:\d+; a long compile is no hang", reports(run)[0])


def test_a_stall_lasts_until_every_core_has_moved_again(tmp_path, monkeypatch):
    """The late core moves first, and those that waited for it have then been idle for longer than the timeout."""
    now, reported, folder = time.monotonic(), [], SharedFolder(str(tmp_path))
    moves = [(now - 9, now - 8), (now + 1, now - 8), (now + 1, now + 1)]
    looks = [[Beat(core, 0, 0, 2, 0, 0, at) for core, at in enumerate(times)] for times in moves]
    monkeypatch.setattr(watchdog.beats, "read", lambda path: looks and looks.pop(0))
    monkeypatch.setattr(watchdog._Watchdog, "_report", lambda self, found, idle: reported.append(found[0].moved_at))
    watchdog.prepare(folder, 3, 0, "key", {})
    watchdog._Watchdog(folder).watch()
    assert reported == [now - 9]


@slow
def test_reports_are_bounded_and_reach_the_server(online, capfd):
    def stall(trainer, *args):
        folder = logger._session._context.folder
        if (count := len(folder.read("stalls") or ())) < watchdog.MOST_REPORTS:
            until(lambda: len(folder.read("stalls") or ()) > count and not folder.is_readable("watchdog-busy"))
        else:
            time.sleep(1)  # long enough for a further report, which must not come

    with XlaSafeWandbLogger(stall_timeout=0.3) as logger:
        common.trainer(logger, max_epochs=2, callbacks=[LambdaCallback(on_train_batch_end=stall)]).fit(
            common.Regression()
        )
    (run,) = online.runs
    assert len(reports(read_run("."))) == capfd.readouterr().err.count("Stalled: ") == watchdog.MOST_REPORTS
    assert "This is the last report" in reports(read_run("."))[0]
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
    before |= {thread for thread, _ in deadline._spares}  # the first logger starts them, on Python 3.12.0 to 3.12.2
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


@slow
@pytest.mark.xla
@pytest.mark.parametrize(
    ("fault", "code", "said"),
    [
        ("sleep", 0, "core 1 is behind: it is at step 3, in diagnose.py"),
        ("skip", 1, "core 1 may have skipped a collective"),
        ("shapes", 0, "recompiling"),
        ("fallback", 0, "aten::_unique2"),
        ("loader", 0, None),
    ],
)
def test_the_example(tmp_path, fault, code, said):
    job = Job(tmp_path, ROOT / "examples/diagnose.py", fault, layout="2x2").wait(code)
    summary = job.run().summary
    assert said in " ".join(job.warnings) if said else summary["health/input_wait"] > summary["health/step_time"] / 2
