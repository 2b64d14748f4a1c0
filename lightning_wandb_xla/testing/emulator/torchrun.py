"""What the emulator learns from ``torchrun``, which starts each core's process itself."""

import dataclasses
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from lightning_wandb_xla.testing.emulator.machine import Machine

COMMAND = "torchrun --nproc-per-node 4 -m lightning_wandb_xla emulate --layout 4x1 train.py"


def is_launcher() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def started_the_cores() -> bool:
    """Whether each of torchrun's processes is a core. With one a host, the script is a launcher like any other."""
    return is_launcher() and int(os.environ["LOCAL_WORLD_SIZE"]) > 1


def place(machine: Machine) -> Machine:
    """Return the machine as this process sees it. Each of torchrun's nodes is a host."""
    count = int(os.environ["LOCAL_WORLD_SIZE"])
    if started_the_cores() and (machine.processes, machine.threads) != (count, 1):
        raise ValueError(f"torchrun started {count} processes, and each can have one core. Use the layout {count}x1.")
    return dataclasses.replace(machine, hosts=int(os.environ["GROUP_WORLD_SIZE"]), host=int(os.environ["GROUP_RANK"]))


def folder() -> str:
    """Return a folder that is the same for every process of the job, though none of them can tell the others."""
    names = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
    job = hashlib.sha256(repr([os.getuid(), *map(os.environ.get, names)]).encode()).hexdigest()[:12]
    path = Path(tempfile.gettempdir(), f"emulated-tpu-{job}")
    path.mkdir(mode=0o700, exist_ok=True)
    # The name can be guessed, and cores unpickle what they find behind the sockets.
    if (found := path.lstat()).st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"Other users can write to {path}. Remove it, or set TMPDIR.")
    return str(path)
