"""The shape of an emulated TPU, as one of its hosts sees it."""

import dataclasses
import math
import re
from typing import Any

#: Processes and threads a host, torch-xla's name for the machine, and GiB of memory a core.
LAYOUTS = {
    "v2-8": (4, 2, "v2-8", 8),
    "v3-8": (4, 2, "v3-8", 16),
    "v4-8": (4, 1, "v4-8", 32),
    "v5e-8": (8, 1, "v5litepod-8", 16),
}
TIMEOUT = 120.0


@dataclasses.dataclass(frozen=True)
class Machine:
    processes: int
    threads: int
    accelerator: str
    memory_gib: int
    hosts: int = 1  # Hosts are counted over all slices.
    host: int = 0
    slices: int = 1
    first_core: int = 0
    timeout: float = TIMEOUT
    device_time: float = 0.0
    #: With ``--diagnose``, the folder for the cores' evidence.
    evidence: str | None = None

    @classmethod
    def of(cls, layout: str, **settings: Any) -> "Machine":
        if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", layout):
            return cls(int(match[1]), int(match[2]), *LAYOUTS["v3-8"][2:], **settings)
        if layout in LAYOUTS:
            return cls(*LAYOUTS[layout], **settings)
        raise ValueError(f"Unknown layout {layout!r}. Use {', '.join(LAYOUTS)}, or processes x threads as in 4x2.")

    def __post_init__(self) -> None:
        if self.hosts < 1 or self.slices < 1 or self.hosts % self.slices:
            raise ValueError(f"{self.hosts} hosts do not make {self.slices} equal slices.")
        if not 0 <= self.first_core < self.world:
            raise ValueError(f"There are {self.world} cores, so ordinal 0 cannot be at {self.first_core}.")
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"The timeout is a number of seconds above 0, and cannot be {self.timeout}.")
        if not 0 <= self.device_time < math.inf:
            raise ValueError(f"The device time is a number of seconds, and cannot be {self.device_time}.")

    @property
    def layout(self) -> tuple[int, int, str]:
        return self.processes, self.threads, self.accelerator

    @property
    def world(self) -> int:
        return self.hosts * self.processes * self.threads

    def ordinal(self, process: int, device: int) -> int:
        """Return a device's ordinal. It and the process are counted over all slices, the device within its process."""
        return (process * self.threads + device - self.first_core) % self.world

    def variables(self) -> dict[str, str]:
        """The host's environment. Its workers and their names are those of its own slice."""
        slice_id, worker = divmod(self.host, self.hosts // self.slices)
        variables = {
            "PJRT_DEVICE": "CPU",
            "CPU_NUM_DEVICES": str(self.processes * self.threads),  # A process that is no worker takes every chip.
            "TPU_SKIP_MDS_QUERY": "1",  # torch-xla then reads the next three, and asks no metadata server.
            "TPU_ACCELERATOR_TYPE": self.accelerator,
            "TPU_WORKER_ID": str(worker),
            "TPU_WORKER_HOSTNAMES": ",".join(["localhost"] * (self.hosts // self.slices)),
        }
        if self.slices > 1:
            variables["MEGASCALE_NUM_SLICES"], variables["MEGASCALE_SLICE_ID"] = str(self.slices), str(slice_id)
            variables["MEGASCALE_COORDINATOR_ADDRESS"] = "localhost"
        return variables
