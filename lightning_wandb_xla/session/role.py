"""Who writes this row?

Of a job's cores, only the one with ordinal 0. A process that is no core writes if it is the only launcher, or a
plain child of that. ``callers`` gathers the facts.
"""

import enum
from typing import NamedTuple


class Role(enum.Enum):
    WRITER = "writes to the run, and creates it or attaches to it if need be"
    STAND_IN = "knows the run and records nothing, since someone else writes"
    BUFFER = "keeps copies of its writes, since it may yet turn out to be the writer"
    TOO_LATE = "records nothing, and says so once"


class Caller(NamedTuple):
    """All that the decision rests on."""

    #: The run has ended, or is ending.
    run_is_over: bool = False
    #: This logger opened the run in this process, and no strategy has said anything of ranks since.
    opened_it_alone: bool = False
    #: A DataLoader worker, or another process that a PJRT thread forked.
    is_helper: bool = False
    #: A spawned child that is still importing the user's script.
    is_importing_main: bool = False
    #: The caller's global rank, or None if it is no core.
    ordinal: int | None = None
    #: Only ``torch.multiprocessing.spawn`` has numbered it. A tuner starts its trials that way too.
    may_be_its_own_job: bool = False
    #: Another process is known to write, or this is the main thread of an XLA worker.
    writer_is_elsewhere: bool = False
    #: This is the launcher of a run that one of its workers created.
    worker_created_it: bool = False
    #: A pod host, or a process with a non-zero rank variable.
    may_have_peers: bool = False


def role_of(caller: Caller) -> Role:
    if caller.run_is_over:
        return Role.TOO_LATE
    if caller.opened_it_alone:
        return Role.WRITER
    if caller.is_helper:
        return Role.STAND_IN
    if caller.is_importing_main:
        return Role.BUFFER
    if caller.ordinal == 0:
        return Role.WRITER
    if caller.ordinal is not None:
        return Role.BUFFER if caller.may_be_its_own_job else Role.STAND_IN
    if caller.writer_is_elsewhere:
        return Role.STAND_IN
    if caller.worker_created_it:
        return Role.WRITER
    return Role.BUFFER if caller.may_have_peers else Role.WRITER
