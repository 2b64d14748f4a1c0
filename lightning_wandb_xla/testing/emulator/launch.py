"""Runs a user's unchanged script on an emulated TPU: ``python -m lightning_wandb_xla emulate``."""

import dataclasses
import functools
import os
import runpy
import signal
import subprocess
import sys

from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.testing.emulator import host, machine
from lightning_wandb_xla.testing.emulator.machine import Machine
from lightning_wandb_xla.util import process

#: A host's index, from the process that starts the hosts.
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
    is_pod = tpu.hosts > 1 and not machine.torchrun_processes()
    if is_pod and _HOST not in os.environ:
        return _start_hosts(tpu.hosts)
    sys.argv = command
    if is_module:
        run_script = functools.partial(runpy.run_module, script, run_name="__main__", alter_sys=True)
    else:
        script = os.path.abspath(script)
        sys.path[0] = os.path.dirname(script)
        run_script = functools.partial(runpy.run_path, script, run_name="__main__")
    if is_pod:
        tpu = _become_host(tpu)
    if not diagnoses:
        host.install(tpu)
        run_script()
        return 0
    from lightning_wandb_xla.testing.emulator import diagnose

    main_processes = machine.torchrun_processes() or tpu.hosts
    evidence, pid = diagnose.new_folder(main_processes), os.getpid()
    tpu = host.install(dataclasses.replace(tpu, evidence=evidence))
    try:
        with host.examined(_own_rank(tpu)):
            run_script()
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


def _become_host(tpu: Machine) -> Machine:
    index = os.environ.pop(_HOST)
    folder = f"host{index}"  # a pod's hosts share no disk
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    return dataclasses.replace(tpu, host=int(index), job=process.unique_name(os.getppid()))


def _start_hosts(hosts: int) -> int:
    command = [sys.executable, *sys.orig_argv[1:]]
    children = [subprocess.Popen(command, env=os.environ | {_HOST: str(i)}) for i in range(hosts)]

    def forward(*_: object) -> None:
        for child in children:
            child.terminate()

    signal.signal(signal.SIGTERM, forward)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the hosts too
    codes = [child.wait() for child in children]
    code = next(filter(None, codes), 0)
    return code if code >= 0 else 128 - code
