"""Runs a user's unchanged script on an emulated TPU: ``python -m lightning_wandb_xla emulate``."""

import dataclasses
import os
import signal
import subprocess
import sys

from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.testing.emulator import host, machine
from lightning_wandb_xla.testing.emulator.machine import Machine
from lightning_wandb_xla.util import process

#: A host's index, from the process that starts the hosts.
_HOST = "LIGHTNING_WANDB_XLA_EMULATED_HOST"


def run(tpu: Machine, command: list[str], is_module: bool, diagnosis: dict[str, object]) -> int:
    """Run the script on each host, and return the exit code. ``diagnosis`` has the flags of ``--diagnose``, if any."""
    if os.path.basename(command[0]) in ("torchrun", "torch.distributed.run", "torch.distributed.launch"):
        sys.exit(
            "torchrun's processes would not be emulated. Put it first:\n"
            "torchrun --nproc-per-node 4 -m lightning_wandb_xla emulate --layout 4x1 train.py"
        )
    run_script = process.prepare_script(command, is_module)
    is_pod = tpu.hosts > 1 and not machine.torchrun_processes()
    if is_pod and _HOST not in os.environ:
        return _start_hosts(tpu.hosts)
    if is_pod:
        tpu = _become_host(tpu)
    if not diagnosis:
        host.install(tpu)
        run_script()
        return 0
    from lightning_wandb_xla.testing.emulator import diagnose

    main_processes = machine.torchrun_processes() or tpu.hosts
    evidence, pid = diagnose.new_folder(main_processes, diagnosis), os.getpid()
    tpu = host.install(dataclasses.replace(tpu, evidence=evidence))
    try:
        with host.examined(_own_rank(tpu)):
            run_script()
    except SystemExit as stop:
        if stop.code:
            raise
    finally:
        code = diagnose.conclude(evidence, main_processes) if os.getpid() == pid else 0
    return code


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
