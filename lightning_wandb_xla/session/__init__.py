"""A logger's run in this process. Code outside this folder uses only the names below.

``role`` says who writes a row, and ``state`` when the run ends. The other modules are functions of a ``Context``:
``opener`` opens the run, ``writer`` routes rows and calls to it, ``stages`` has the cores agree on it, and ``closer``
ends it. ``registry``, ``current`` and ``exits`` serve all the loggers of the process.
"""

from lightning_wandb_xla.session.artifacts import download as download_artifact
from lightning_wandb_xla.session.exits import note_sigterm
from lightning_wandb_xla.session.role import Role
from lightning_wandb_xla.session.session import Session, in_core, in_launcher, is_any_alive
from lightning_wandb_xla.session.starter import start
from lightning_wandb_xla.session.stored import LARGE_ARGUMENTS, large_arguments

__all__ = [
    "LARGE_ARGUMENTS",
    "Role",
    "Session",
    "download_artifact",
    "in_core",
    "in_launcher",
    "is_any_alive",
    "large_arguments",
    "note_sigterm",
    "start",
]
