"""LightningCLI, with the config in ``examples/``."""

import inspect
import re
import sys

import common
import pytest
import wandb
import yaml
from harness import ROOT, Job
from lightning.pytorch.cli import LightningCLI

from lightning_wandb_xla import WandbSaveConfigCallback, XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run, read_runs

CONFIG = ROOT / "examples" / "cli.yaml"


@pytest.fixture
def cli(here, monkeypatch):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["cli.py", "fit", "--trainer.accelerator=cpu", *map(str, args)])
        LightningCLI(common.Regression, save_config_callback=WandbSaveConfigCallback)
        wandb.finish()

    return run


def assert_holds_the_config(run):
    assert (run.entity, run.group, run.tags, run.exit_code) == ("my-team", "baseline", ["tpu", "small"], 0)
    assert run.config["model"]["lr"] == 0.05 and run.config["trainer"]["logger"]["init_args"]["group"] == "baseline"
    assert "lightning_config.yaml" in run.files and "health/step_time" in run.summary
    assert yaml.safe_load((run.path / "files/lightning_config.yaml").read_text())["trainer"]["max_epochs"] == 1


@pytest.mark.xla
@pytest.mark.slow
def test_the_example_on_eight_cores(tmp_path):
    run = Job(tmp_path, ROOT / "examples/cli.py", "fit", "--config", CONFIG, layout="v3-8").wait().run()
    assert_holds_the_config(run)
    assert [[step for step, _ in run.series(key)] for key in ("train/loss", "gradients/linear.bias")] == [
        [0, 1, 2, 3],
        [1, 3],
    ]


def test_one_config_can_be_launched_twice_and_again_from_its_saved_copy(cli):
    cli("--config", CONFIG)
    cli("--config", CONFIG)
    cli("--config", read_runs(".")[0].path / "files/lightning_config.yaml")
    assert len(read_runs(".")) == 3
    for run in read_runs("."):
        assert_holds_the_config(run)


def printed(cli, capsys, *args):
    with pytest.raises(SystemExit, match="0"):
        cli(*args)
    return capsys.readouterr().out


def test_print_config_round_trips_and_starts_no_run(cli, capsys, here):
    (here / "printed.yaml").write_text(first := printed(cli, capsys, "--config", CONFIG, "--print_config"))
    assert printed(cli, capsys, "--config", "printed.yaml", "--print_config") == first
    assert "group: baseline" in first and read_runs(here) == []


def test_every_parameter_has_help_and_help_starts_no_run(cli, capsys, here):
    text = printed(cli, capsys, "--trainer.logger.help", "lightning_wandb_xla.XlaSafeWandbLogger")
    lines = [" ".join(entry.split()) for entry in text.split("\n  --")[1:]]
    entries = {re.split("[ ,]", line)[0].rpartition(".")[2]: line for line in lines}
    for name in inspect.signature(XlaSafeWandbLogger).parameters.keys() - {"kwargs"}:
        assert ". (type:" in entries[name], name
    assert read_runs(here) == []


def typed(cli, folder, *lines, newline="\n"):
    head = [
        "trainer:",
        "  max_epochs: 1",
        "  logger:",
        "    class_path: lightning_wandb_xla.XlaSafeWandbLogger",
        "    init_args:",
    ]
    (folder / "typed.yaml").write_bytes(newline.join([*head, *(f"      {line}" for line in lines), ""]).encode())
    cli("--config", "typed.yaml")


def test_yaml_as_people_type_it(cli, here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    typed(cli, here, "tags: a", "id: 123", "log_model: all", "save_dir: ~/données", "name: été", newline="\r\n")
    run = read_run(here / "données")
    assert (run.tags, run.id, run.name, len(run.artifacts)) == (["a"], "123", "été", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("log_model: best", 'key "log_model"(.|\n)*best'),
        ("mode: of", 'key "mode"(.|\n)*of'),
        ("grup: a", "'grup'"),
        ("stall_timeout: 10m", 'key "stall_timeout"(.|\n)*10m'),
        ("stall_timeout: -5", "stall_timeout cannot be -5.0. Give a number of seconds above 0"),
    ],
)
def test_a_wrong_line_is_named(cli, here, capsys, line, message):
    with pytest.raises((SystemExit, TypeError, ValueError)) as caught:
        typed(cli, here, line)
    # The usage text, which comes first, names every option whatever is wrong.
    assert re.search(message, capsys.readouterr().err.partition("error:")[2] + str(caught.value))
    assert read_runs(here) == []


def test_without_our_logger_the_config_is_saved_as_lightning_saves_it(cli, here):
    cli("--trainer.logger=false", "--trainer.max_epochs=1")
    assert (here / "config.yaml").is_file()
