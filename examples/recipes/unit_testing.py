"""Three ways to test code that logs, none of which needs a key or a network: pytest unit_testing.py"""

from unittest import mock

import lightning as L
from model import Regression, loader

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run


def train(folder, **arguments):
    """The code under test."""
    with XlaSafeWandbLogger(project="recipes", save_dir=folder, **arguments) as logger:
        L.Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=1, logger=logger).fit(Regression(), loader())


def test_what_a_real_run_holds(tmp_path):
    train(tmp_path, offline=True)
    run = read_run(tmp_path)
    assert run.config == {"lr": 0.1}
    assert [step for step, _ in run.series("train/loss")] == [0, 1, 2, 3, 4, 5]


def test_with_a_mock(tmp_path):
    with mock.patch("wandb.init") as init:
        train(tmp_path)
    assert init.call_args.kwargs["project"] == "recipes"
    assert init.return_value.log.call_count == 6


def test_with_logging_turned_off(tmp_path):
    train(tmp_path, mode="disabled")
    assert list(tmp_path.rglob("*.ckpt")) and not list(tmp_path.rglob("*.wandb"))
