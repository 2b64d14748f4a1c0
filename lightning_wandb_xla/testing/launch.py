"""Runs a user's unchanged script on an emulated TPU: ``python -m lightning_wandb_xla emulate``."""

import dataclasses
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning_wandb_xla.testing import emulator, torchrun
from lightning_wandb_xla.testing.machine import Machine

_HOST = "LIGHTNING_WANDB_XLA_EMULATED_HOST"  # "<index>:<folder>", from the process that starts the hosts


def run(tpu: Machine, command: list[str], is_module: bool) -> int:
    if os.path.basename(command[0]) in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
        sys.exit(f"torchrun's processes would not be emulated. Put it first:\n{torchrun.COMMAND}")
    if not is_module and not os.path.exists(command[0]):
        sys.exit(f"There is no script {command[0]!r}. For a module, use -m.")
    folder = None
    if tpu.hosts > 1 and not torchrun.is_launcher():
        if _HOST not in os.environ:
            return _start_hosts(tpu.hosts)
        host, _, folder = os.environ.pop(_HOST).partition(":")
        tpu = dataclasses.replace(tpu, host=int(host))
    emulator.install(tpu, folder)
    script = os.path.abspath(command[0])
    sys.argv = command
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(script)
    if folder:  # A pod's hosts share no disk.
        Path(f"host{tpu.host}").mkdir(exist_ok=True)
        os.chdir(f"host{tpu.host}")
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")
    return 0


def _start_hosts(hosts: int) -> int:
    with tempfile.TemporaryDirectory(prefix="emulated-tpu-") as folder:
        command = [sys.executable, *sys.orig_argv[1:]]
        launchers = [subprocess.Popen(command, env={**os.environ, _HOST: f"{i}:{folder}"}) for i in range(hosts)]

        def forward(*_: object) -> None:
            for launcher in launchers:
                launcher.terminate()

        signal.signal(signal.SIGTERM, forward)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the hosts too
        codes = [launcher.wait() for launcher in launchers]
    return next((code if code > 0 else 128 - code for code in codes if code), 0)
