"""Test TPU code without a TPU, and W&B code without an account. See ``docs/testing.rst``."""

from lightning_wandb_xla.testing.emulator.collectives import CollectiveError
from lightning_wandb_xla.testing.emulator.host import emulate
from lightning_wandb_xla.testing.reader import Run, read_run, read_runs
from lightning_wandb_xla.testing.server import LocalServer

__all__ = ["CollectiveError", "LocalServer", "Run", "emulate", "read_run", "read_runs"]
