"""Runs a user's unchanged script on an emulated TPU: ``python -m lightning_wandb_xla emulate``."""

import dataclasses
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from lightning_wandb_xla.rank import SINGLE_RANK, Rank
from lightning_wandb_xla.testing.emulator import host as emulator
from lightning_wandb_xla.testing.emulator import torchrun
from lightning_wandb_xla.testing.emulator.machine import Machine

_HOST = "LIGHTNING_WANDB_XLA_EMULATED_HOST"  # "<index>:<folder>", from the process that starts the hosts


def run(tpu: Machine, command: list[str], is_module: bool, diagnoses: bool = False) -> int:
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
    launchers = int(os.environ["LOCAL_WORLD_SIZE"]) if torchrun.is_launcher() else tpu.hosts
    if diagnoses:
        from lightning_wandb_xla.testing.emulator import diagnose
    evidence = diagnose.new_folder(launchers) if diagnoses else None
    tpu = emulator.install(dataclasses.replace(tpu, evidence=evidence), folder).machine
    pid, has_findings = os.getpid(), False
    try:
        with emulator.examined(evidence, _own_core(tpu)):
            _run_script(tpu, command, is_module, has_own_disk=folder is not None)
    except SystemExit as stop:
        if stop.code or evidence is None:
            raise
    finally:
        if evidence is not None and os.getpid() == pid:
            has_findings = diagnose.conclude(evidence, launchers)
    return int(has_findings)


def _own_core(tpu: Machine) -> Rank:
    """Return the core that this process is, if the script launches no others."""
    if torchrun.started_the_cores():
        return Rank(tpu.ordinal(int(os.environ["RANK"]), 0), tpu.world, 0, tpu.host)
    return SINGLE_RANK._replace(global_rank=tpu.world + tpu.host)  # so that its evidence is no worker's


def _run_script(tpu: Machine, command: list[str], is_module: bool, has_own_disk: bool) -> None:
    script = os.path.abspath(command[0])
    sys.argv = command
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(script)
    if has_own_disk:  # A pod's hosts share no disk.
        Path(f"host{tpu.host}").mkdir(exist_ok=True)
        os.chdir(f"host{tpu.host}")
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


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
