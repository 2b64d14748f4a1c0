"""A key is planted by each route, and all that is written is searched for it."""

import dataclasses
import json
import pickle
import sys
from pathlib import Path

import common
import pytest
import torch
import wandb
from harness import Job
from internals import session_of
from lightning.pytorch.cli import LightningCLI

from lightning_wandb_xla import WandbSaveConfigCallback, XlaSafeWandbLogger
from lightning_wandb_xla.testing import check
from lightning_wandb_xla.util import redact

KEY = "5ec2e7" * 7


@pytest.fixture(autouse=True)
def no_key_is_known(monkeypatch):
    monkeypatch.setattr(redact, "_known", set())


def holders(server, *folders):
    """Where the key is."""
    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert len(files) > 5
    found = [str(file) for file in files if KEY.encode() in file.read_bytes()]
    return found + [run.id for run in server.runs if KEY in repr(run)]


def in_netrc(server, monkeypatch, here):
    monkeypatch.setenv("NETRC", str(netrc := here.parent / f"{here.name}-netrc"))
    netrc.write_text(f"machine {server.url.removeprefix('http://')}\n  login user\n  password {KEY}\n")


ROUTES = {
    "dict": lambda server, monkeypatch, here: {"settings": {"api_key": KEY}},
    "Settings": lambda server, monkeypatch, here: {"settings": wandb.Settings(api_key=KEY)},
    "variable": lambda server, monkeypatch, here: monkeypatch.setenv("WANDB_API_KEY", KEY),
    "netrc": in_netrc,
    "header": lambda server, monkeypatch, here: {
        "settings": {"api_key": "1" * 40, "x_extra_http_headers": {"Proxy-Token": KEY}}
    },
}


class Careless(common.Regression):
    def __init__(self, run_logger):
        super().__init__()
        self.save_hyperparameters("run_logger", logger=False)

    def on_train_end(self):
        self.trainer.save_checkpoint("with-logger.ckpt")
        raise ValueError(f"could not log in with {KEY}")


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize("route", ROUTES)
def test_a_key_is_written_nowhere(online, here, monkeypatch, route, eager):
    monkeypatch.delenv("WANDB_API_KEY")
    arguments = ROUTES[route](online, monkeypatch, here) or {}
    config = {"whole": {"wandb": {"key": KEY}}, "word": "key", "login": Login(), "set": {KEY}}
    logger = XlaSafeWandbLogger(eager=eager, config=config, **arguments)
    Path("before.pickle").write_bytes(pickle.dumps(logger))
    logger.experiment  # noqa: B018
    logger.log_hyperparams({"token": KEY})
    with pytest.raises(ValueError, match=KEY):
        common.trainer(logger).fit(Careless(logger))
    Path("after.pickle").write_bytes(pickle.dumps([logger, wandb.config]))
    logger.finish()
    assert holders(online, here, session_of(logger).job.folder.path) == []
    (run,) = online.runs
    assert run.config["word"] == "key" and "could not log in with <hidden> (at " in run.summary["failure"]
    assert torch.load("with-logger.ckpt", weights_only=False)["hyper_parameters"]["run_logger"].version == run.id


def test_a_key_that_the_script_puts_in_the_config_does_not_reach_the_server(online):
    with XlaSafeWandbLogger(settings={"api_key": KEY}):
        wandb.config.update({"env": {"WANDB_API_KEY": KEY}})
    assert online.runs[0].config == {"env": {"WANDB_API_KEY": "<hidden>"}}


@pytest.mark.parametrize("where", ["file", "command line"])
def test_a_key_in_the_clis_config(online, here, monkeypatch, where):
    logger = {"class_path": "lightning_wandb_xla.XlaSafeWandbLogger", "dict_kwargs": {"settings": {"api_key": KEY}}}
    text = json.dumps({"trainer": {"max_epochs": 1, "accelerator": "cpu", "logger": logger}})
    (file := here.parent / f"{here.name}.yaml").write_text(text)
    given = f"--config={file}" if where == "file" else f"--trainer={json.dumps(json.loads(text)['trainer'])}"
    monkeypatch.setattr(sys, "argv", ["cli.py", "fit", given])
    LightningCLI(common.Regression, save_config_callback=WandbSaveConfigCallback)
    wandb.finish()
    assert holders(online, here) == [] and sys.argv[2] == given
    assert online.runs[0].config["trainer"]["max_epochs"] == 1 and "lightning_config.yaml" in online.runs[0].files


def test_check_hides_every_known_key():
    redact.remember(["local-and-not-hexadecimal"])
    assert check.redact("a local-and-not-hexadecimal b") == "a <key> b"


def test_a_key_in_settings_works_in_a_spawned_writer(tmp_path, server):
    env = {name: value for name, value in server.env.items() if name != "WANDB_API_KEY"}
    job = Job(tmp_path / "job", "spawned_with_key.py", env={**env, "JOB_KEY": KEY}).wait()
    assert [(run.series("tag"), len(run.artifacts), run.exit_code) for run in server.runs] == [
        (common.tags(1), 1, 0)
    ] * 2
    assert holders(server, job.folder) == [] and job.warnings == []


@dataclasses.dataclass
class Settings:
    token: str = KEY
    parent: object = None
    unset: object = dataclasses.field(init=False, repr=False, compare=False)


@dataclasses.dataclass
class Login:
    token: str = KEY


def test_the_scripts_objects_are_not_walked_and_their_text_has_no_key(online, here):
    settings = Settings()
    settings.parent = settings
    with XlaSafeWandbLogger(settings={"api_key": KEY}, config={"login": Login()}) as logger:
        logger.log_hyperparams({"settings": settings})
    config = online.runs[0].config
    assert config["login"] == {"token": "<hidden>"} and "token='<hidden>'" in config["settings"]
    assert holders(online, here) == []


def test_another_hosts_password_is_no_key(online, here, monkeypatch):
    monkeypatch.setenv("NETRC", str(netrc := here / "netrc"))
    netrc.write_text("machine example.org\n  login user\n  password an-ordinary-phrase\n")
    XlaSafeWandbLogger(config={"text": "an-ordinary-phrase"}).finish()
    assert online.runs[0].config == {"text": "an-ordinary-phrase"}


def test_a_pickle_keeps_the_project_and_the_entity_whatever_they_hold(here, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "a-key-like-a-team-name")
    logger = XlaSafeWandbLogger(project="a-key-like-a-team-name", entity="a-key-like-a-team-name", eager=False)
    assert b"<hidden>" not in pickle.dumps(logger)
