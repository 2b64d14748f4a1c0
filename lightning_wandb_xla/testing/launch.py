"""Runs a user's unchanged script on an emulated TPU: ``python -m lightning_wandb_xla emulate``."""

import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning_wandb_xla.testing.emulator import Emulator

_HOST = "LIGHTNING_WANDB_XLA_EMULATED_HOST"  # "<index>:<folder>", from the process that starts the hosts


def run(tpu: Emulator, command: list[str], is_module: bool) -> int:
    if not is_module and not os.path.exists(command[0]):
        sys.exit(f"There is no script {command[0]!r}. For a module, use -m.")
    if tpu.hosts > 1:
        if _HOST not in os.environ:
            return _start_hosts(tpu.hosts)
        host, _, tpu.folder = os.environ.pop(_HOST).partition(":")
        tpu.host = int(host)
    tpu.install()
    script = os.path.abspath(command[0])
    sys.argv = command
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(script)
    if tpu.hosts > 1:  # a pod's hosts share no disk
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
