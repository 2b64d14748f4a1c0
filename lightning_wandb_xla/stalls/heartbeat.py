"""Each rank's progress, in a small file that other processes can read while that rank holds the GIL."""

import contextlib
import glob
import struct
from pathlib import Path
from typing import NamedTuple

from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.util import process

LAYOUT = struct.Struct("qqQqdqqd?dd")
#: The rank of a main process that waits for its ranks to begin.
STARTING = -1

# The facts in a rank's status.
#: Its frames, once it has paused for half the timeout.
STACK = "stack"
#: For rank 0's host, which cannot read another host's files: a heartbeat's fields from ``step`` to ``is_compiling``.
PROGRESS = "progress"
#: In a process's status: a sentence on how many ranks have come to ``init_process_group``.
ARRIVALS = "arrivals"


class Heartbeat(NamedTuple):
    """One rank's progress. Times are ``time.monotonic``, which the processes of a host share."""

    rank: int
    pid: int
    thread: int
    #: It is 0 if it is not known.
    world_size: int
    moved_at: float
    #: How many steps have ended, which is also the number of the one in progress.
    step: int = 0
    #: Counts its batches, backward passes and steps, which all ranks have in the same order.
    position: int = 0
    #: The last step's ``StepTimer.lead_time``.
    lead_time: float = -1.0
    is_compiling: bool = False
    #: When XLA was last seen to compile.
    compiled_at: float = 0.0
    #: When its process last brought its facts up to date. It cannot while native code holds the GIL.
    ticked_at: float = 0.0


def read(folder: Path) -> list[Heartbeat]:
    """Return the heartbeats of this host's live ranks in their order or, if none has begun, of its main processes."""
    found = []
    for name in glob.glob("heartbeat-*", root_dir=folder):
        with contextlib.suppress(OSError, struct.error):
            found.append(Heartbeat(*LAYOUT.unpack((folder / name).read_bytes())))
    alive = sorted(beat for beat in found if process.is_alive(beat.pid))
    return [beat for beat in alive if beat.rank != STARTING] or alive


def of_other_hosts(job: Job) -> list[Heartbeat]:
    """Return what rank 0's host has heard of the others. Their processes and clocks mean nothing here."""
    return [
        Heartbeat(status.rank.global_rank, 0, 0, 0, 0, *status.facts[PROGRESS])
        for status in job.mirror.statuses()
        if status.rank and status.facts.get(PROGRESS)
    ]


def arrivals(job: Job) -> list[str]:
    """Return what this host's processes that wait in ``init_process_group`` have counted."""
    return [status.facts[ARRIVALS] for status in job.local_statuses() if status.facts.get(ARRIVALS)]
