"""Runs a user's unchanged script on an emulated TPU: ``python -m lightning_wandb_xla emulate``."""

import dataclasses
import os
import runpy
import signal
import subprocess
import sys
import tempfile

from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.testing.emulator import host, machine
from lightning_wandb_xla.testing.emulator.machine import Machine

#: "<index>:<folder>", from the process that starts the hosts.
_HOST = "LIGHTNING_WANDB_XLA_EMULATED_HOST"


def run(tpu: Machine, command: list[str], is_module: bool, diagnoses: bool) -> int:
    """Run the script on each host, and return the exit code."""
    script = command[0]
    if os.path.basename(script) in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
        sys.exit(
            "torchrun's processes would not be emulated. Put it first:\n"
            "torchrun --nproc-per-node 4 -m lightning_wandb_xla emulate --layout 4x1 train.py"
        )
    if not is_module and not os.path.exists(script):
        sys.exit(f"There is no script {script!r}. For a module, use -m.")
    main_processes = tpu.hosts
    if machine.is_under_torchrun():
        main_processes = machine.torchrun_processes()
    elif tpu.hosts > 1:
        if _HOST not in os.environ:
            return _start_hosts(tpu.hosts)
        index, folder = os.environ.pop(_HOST).split(":", 1)
        tpu = dataclasses.replace(tpu, host=int(index), sockets=folder)
    if not diagnoses:
        _run_script(host.install(tpu), command, is_module)
        return 0
    from lightning_wandb_xla.testing.emulator import diagnose

    evidence, pid = diagnose.new_folder(main_processes), os.getpid()
    tpu = host.install(dataclasses.replace(tpu, evidence=evidence))
    try:
        with host.examined(_own_rank(tpu)):
            _run_script(tpu, command, is_module)
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        has_findings = os.getpid() == pid and diagnose.conclude(evidence, main_processes)
    return int(has_findings)


def _own_rank(tpu: Machine) -> Rank:
    """Return the rank that this process is, if the script launches no others."""
    if machine.torchrun_started_ranks():
        return Rank(tpu.global_rank(int(os.environ["RANK"]), 0), tpu.world_size, 0, tpu.host)
    return Rank(tpu.world_size + tpu.host, 1, 0, 0)  # so that its evidence is no worker's


def _run_script(tpu: Machine, command: list[str], is_module: bool) -> None:
    script = os.path.abspath(command[0])
    sys.argv = command
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(script)
    if tpu.sockets:  # a pod's hosts share no disk
        folder = f"host{tpu.host}"
        os.makedirs(folder, exist_ok=True)
        os.chdir(folder)
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


def _start_hosts(hosts: int) -> int:
    with tempfile.TemporaryDirectory(prefix="emulated-tpu-") as folder:
        command = [sys.executable, *sys.orig_argv[1:]]
        children = [subprocess.Popen(command, env={**os.environ, _HOST: f"{i}:{folder}"}) for i in range(hosts)]

        def forward(*_: object) -> None:
            for child in children:
                child.terminate()

        signal.signal(signal.SIGTERM, forward)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the hosts too
        codes = [child.wait() for child in children]
    code = next(filter(None, codes), 0)
    return code if code >= 0 else 128 - code
