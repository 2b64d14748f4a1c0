"""Who writes this row?

Of a job's cores, only the one with ordinal 0. A process that is no core writes if it is the only launcher, or a
plain child of that. Nothing here changes anything.
"""

import enum
from typing import NamedTuple

from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.session.state import State, Writer
from lightning_wandb_xla.upstream import lightning, python, xla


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

    @property
    def is_core(self) -> bool:
        return self.ordinal is not None and not self.is_helper and not self.is_importing_main


class Known(NamedTuple):
    """What this process knows of one logger, beside its state."""

    strategy_core: Core | None = None
    was_constructed_here: bool = False
    is_connected: bool = False
    has_joined_cores: bool = False


class Surroundings:
    """What the calling thread can find out. Each is asked only if it is needed, since every row comes this way."""

    def __init__(self, folder: SharedFolder) -> None:
        self._folder = folder

    thread_core = staticmethod(cores.thread_core)
    xla_process_core = staticmethod(cores.xla_process_core)
    process_core = staticmethod(cores.process_core)
    is_helper = staticmethod(cores.is_helper_process)
    is_importing_main = staticmethod(python.importing_main_again)
    lightning_rank = staticmethod(lightning.process_rank)

    def is_xla_worker(self) -> bool:
        return xla.in_worker() and python.in_child()

    def has_run_note(self) -> bool:
        return self._folder.has(notes.RUN)


def caller_of(state: State, known: Known, around: Surroundings) -> Caller:
    """Gather the facts about the calling thread."""
    if state.is_over:
        return Caller(run_is_over=True)
    named = around.thread_core() or known.strategy_core or around.xla_process_core()
    is_unnamed_original = named is None and known.was_constructed_here
    if is_unnamed_original and known.is_connected and not known.has_joined_cores:
        return Caller(opened_it_alone=True)
    is_elsewhere = state.writer is Writer.ANOTHER_PROCESS
    caller = Caller(is_helper=around.is_helper(), is_importing_main=around.is_importing_main())
    if (core := named or around.process_core()) is not None:
        return caller._replace(ordinal=core.ordinal, may_be_its_own_job=is_unnamed_original and not is_elsewhere)
    return caller._replace(
        writer_is_elsewhere=is_elsewhere or around.is_xla_worker(),
        worker_created_it=state.ends_here and (known.is_connected or around.has_run_note()),
        may_have_peers=state.writer is Writer.UNKNOWN or around.lightning_rank() != 0,
    )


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
