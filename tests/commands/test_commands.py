"""``run``, ``install`` and ``show``, and how each command meets a bad flag."""

import sys
from importlib import metadata

import common
import pytest
from harness import Job, xla

from lightning_wandb_xla import XlaSafeWandbLogger, __main__
from lightning_wandb_xla.client import annotate
from lightning_wandb_xla.util.log import LoggingWarning

RUN = ["-m", "lightning_wandb_xla", "run"]


def assert_ours(job, ranks):
    (run,) = job.runs
    assert [note["kinds"] for note in job.notes("rank")] == [[True, True]] * ranks
    assert (run.series("tag"), run.project, run.exit_code) == (common.tags(4), "p", 0)
    assert run.summary[f"per_core/tag/{ranks - 1}"] == 300 + ranks - 1 and job.warnings == []
    return run


@pytest.mark.parametrize("setup", [pytest.param("ddp", marks=pytest.mark.slow), "ddp_spawn"])
def test_run_replaces_the_logger_in_every_rank(tmp_path, setup):
    job = Job(tmp_path, "stock_script.py", setup, "subclass", "--health", prefix=[*RUN, "--per-core"]).wait()
    assert assert_ours(job, 2).summary["mine"] == 1 and "health/step_time" not in job.run().summary
    for note in job.notes("main"):
        assert note["arguments"] == [setup, "subclass", "--health"] and not note["is_torch_imported"]


@pytest.mark.parametrize("layout", [xla("1x2", slow=True)])
def test_run_takes_a_module_on_a_tpus_threads(tmp_path, layout):
    job = Job(tmp_path, "-m", *RUN[1:], "--per-core", "--health", "-m", "stock_script", "tpu", layout=layout).wait()
    assert "health/step_time" in assert_ours(job, 2).summary


def test_install_reaches_a_name_that_is_already_bound(tmp_path):
    assert_ours(Job(tmp_path, "stock_script.py", "cpu", env={"JOB_INSTALLS": "1"}).wait(), 1)


def main(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["lightning-wandb-xla", *arguments])
    return __main__.main()


def test_show_prints_what_each_run_holds(here, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="There is no run below"):
        main(monkeypatch, "show", ".")
    with pytest.warns(LoggingWarning), pytest.raises(KeyError), XlaSafeWandbLogger(id="bad", health=True) as logger:
        common.L.Fabric(accelerator="cpu", loggers=logger).setup(common.Regression())
        logger.log_metrics({"loss": float("nan"), "once": 2.5}, 0), logger.log_metrics({"loss": 0.25}, 1)
        logger.experiment.summary["lost_rows"] = 3
        annotate.save_file(logger.experiment, "stall.txt", "core 1 is behind")
        raise KeyError("boom")
    XlaSafeWandbLogger(id="good").finish()
    capsys.readouterr()
    assert main(monkeypatch, "show", ".") == 0
    shown = " ".join(capsys.readouterr().out.split())
    parts = [
        "Run bad: failed, exit code 1, 2 rows",
        "KeyError: 'boom'",
        "lost_rows: 3",
        "findings: The first non-finite",
    ]
    parts += ["stalls: core 1 is behind", "loss 0.25 once 2.5", "Run good: finished"]
    assert [part for part in parts if part not in shown] == []


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("run --helth train.py", "--helth"),
        ("run --heal train.py", "--heal"),
        ("run --stall-timeout 0 train.py", "--stall-timeout"),
        ("run --ignore a.py:b train.py", "--ignore"),
        ("show . --all", "--all"),
        ("check --offline", "--offline"),
        ("emulate --step 3 train.py", "--step"),
        ("emulate --steps 3 train.py", "--steps needs --diagnose"),
        ("emulate --diagnose --steps many train.py", "--steps"),
    ],
)
def test_a_bad_flag_is_refused_by_name(here, monkeypatch, capsys, command, named):
    with pytest.raises(SystemExit) as stop:
        main(monkeypatch, *command.split())
    assert stop.value.code == 2 and named in capsys.readouterr().err.splitlines()[-1]


def test_the_console_script_is_the_same_command():
    (script,) = metadata.entry_points(group="console_scripts", name="lightning-wandb-xla")
    assert script.load() is __main__.main
