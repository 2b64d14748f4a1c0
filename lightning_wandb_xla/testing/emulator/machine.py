"""The shape of an emulated TPU, as one of its hosts sees it, and its place under ``torchrun``."""

import dataclasses
import math
import os
import re
from typing import Any

#: Processes and threads a host, torch-xla's name for the machine, and GiB of memory a core.
LAYOUTS = {
    "v2-8": (4, 2, "v2-8", 8),
    "v3-8": (4, 2, "v3-8", 16),
    "v4-8": (4, 1, "v4-8", 32),
    "v5e-8": (8, 1, "v5litepod-8", 16),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    processes: int
    threads: int
    accelerator: str = "v3-8"
    memory_gib: int = 16
    hosts: int = 1  # Hosts are counted over all slices.
    host: int = 0
    slices: int = 1
    first_core: int = 0
    timeout: float = 120.0
    device_time: float = 0.0
    #: What tells the job from others on this computer, if it has several main processes.
    job: str | None = None
    #: With ``--diagnose``, the folder for the ranks' evidence.
    evidence: str | None = None

    @classmethod
    def of(cls, layout: str, **settings: Any) -> "Machine":
        if re.fullmatch(r"[1-9]\d*x[1-9]\d*", layout):
            return cls(*map(int, layout.split("x")), **settings)  # type: ignore[arg-type]
        if layout in LAYOUTS:
            return cls(*LAYOUTS[layout], **settings)
        raise ValueError(f"Unknown layout {layout!r}. Use {', '.join(LAYOUTS)}, or processes x threads as in 4x2.")

    def __post_init__(self) -> None:
        if self.hosts < 1 or self.slices < 1 or self.hosts % self.slices:
            raise ValueError(f"{self.hosts} hosts do not make {self.slices} equal slices.")
        if not 0 <= self.first_core < self.world_size:
            raise ValueError(f"There are {self.world_size} cores, so ordinal 0 cannot be at {self.first_core}.")
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"The timeout is a number of seconds above 0, and cannot be {self.timeout}.")
        if not 0 <= self.device_time < math.inf:
            raise ValueError(f"The device time is a number of seconds, and cannot be {self.device_time}.")

    @property
    def layout(self) -> tuple[int, int, str]:
        return self.processes, self.threads, self.accelerator

    @property
    def devices(self) -> int:
        """How many each host has."""
        return self.processes * self.threads

    @property
    def world_size(self) -> int:
        return self.hosts * self.devices

    def global_rank(self, process: int, device: int) -> int:
        """Return a device's rank. It and the process are counted over all slices, the device within its process."""
        return (process * self.threads + device - self.first_core) % self.world_size

    def variables(self) -> dict[str, str]:
        """Return the host's environment. Its workers and their names are those of its own slice."""
        hosts_in_slice = self.hosts // self.slices
        slice_id, worker = divmod(self.host, hosts_in_slice)
        variables = {
            "PJRT_DEVICE": "CPU",
            "CPU_NUM_DEVICES": str(self.devices),  # A process that is no worker takes every chip.
            "TPU_SKIP_MDS_QUERY": "1",  # torch-xla then reads the next three, and asks no metadata server.
            "TPU_ACCELERATOR_TYPE": self.accelerator,
            "TPU_WORKER_ID": str(worker),
            "TPU_WORKER_HOSTNAMES": ",".join(["localhost"] * hosts_in_slice),
        }
        if self.slices > 1:
            variables |= {
                "MEGASCALE_NUM_SLICES": str(self.slices),
                "MEGASCALE_SLICE_ID": str(slice_id),
                "MEGASCALE_COORDINATOR_ADDRESS": "localhost",
            }
        return variables


# torchrun, which starts each rank's process itself


def torchrun_processes() -> int:
    """Return how many processes it has started on this host, or 0 if it has not started this one."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def torchrun_started_ranks() -> bool:
    """Whether each of torchrun's processes is a rank. With one a host, the script is a main process like any other."""
    return torchrun_processes() > 1


def place(tpu: Machine) -> Machine:
    """Return the machine as this process sees it. Each of torchrun's nodes is a host."""
    count = torchrun_processes()
    if not count:
        return tpu
    if count > 1 and (tpu.processes, tpu.threads) != (count, 1):
        raise ValueError(f"torchrun started {count} processes, and each can have one core. Use the layout {count}x1.")
    return dataclasses.replace(
        tpu,
        hosts=int(os.environ["GROUP_WORLD_SIZE"]),
        host=int(os.environ["GROUP_RANK"]),
        job=os.environ["MASTER_PORT"],
    )
