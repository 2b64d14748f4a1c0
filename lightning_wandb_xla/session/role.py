"""Who writes a row?

Of a job's ranks, only rank 0. A process that has no rank writes if it is the only main process, or a plain child of it.
"""

import enum
import threading

from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_wandb_xla.job.discovery import LoggerId
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.rank import Rank, is_helper_process, process_rank, thread_rank, xla_process_rank
from lightning_wandb_xla.session.lifecycle import Lifecycle
from lightning_wandb_xla.util import process, xla


class Role(enum.Enum):
    WRITER = "writes to the run, and creates it or attaches to it if need be"
    STAND_IN = "knows the run and records nothing, since someone else writes"
    BUFFER = "keeps copies of its writes, since it may yet turn out to be the writer"
    TOO_LATE = "records nothing, and says so once"


class Writer(enum.Enum):
    """Who writes what this process logs while it has no rank."""

    THIS_PROCESS, OTHER_PROCESS, UNKNOWN = range(3)


def lightning_says_rank_zero() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


class Place:
    """Where this process stands in one logger's job: its ranks, and the role of each of its threads."""

    def __init__(self, lifecycle: Lifecycle, job: Job) -> None:
        self._lifecycle, self._job = lifecycle, job
        #: None if the logger was constructed in another process.
        self.logger_id: LoggerId | None = None
        #: Whether this process's own main process has pickled the logger to it.
        self.was_received = False
        #: The ranks of this process that the job has as running.
        self.running: set[Rank] = set()
        self._is_exiting = False
        self.set_writer(Writer.THIS_PROCESS)
        self.set_strategy_rank(None)

    def set_logger_id(self, logger_id: LoggerId | None) -> None:
        self.logger_id = logger_id
        self._forget_roles()

    def mark_received(self) -> None:
        self.was_received = True

    def set_writer(self, writer: Writer) -> None:
        self.writer = writer
        self._forget_roles()

    def set_strategy_rank(self, rank: Rank | None) -> None:
        """Take what a strategy says of this process. A PJRT thread knows by itself."""
        self.strategy_rank = rank
        self._forget_roles()

    def _forget_roles(self) -> None:
        self._roles = threading.local()

    def rank(self) -> Rank | None:
        return thread_rank() or self.strategy_rank or process_rank()

    def known_role(self) -> Role | None:
        """Return the calling thread's role if ``enter`` has settled it, and nothing has happened since."""
        phase, role = getattr(self._roles, "settled", (None, None))
        return role if phase is self._lifecycle.phase else None

    def enter(self) -> tuple[Role, bool]:
        """Return the role of a caller that is about to use the run, and whether it is a rank that has just arrived.

        If that rank's process dies from now on, the job has failed.
        """
        roles, phase = self._roles, self._lifecycle.phase
        role, rank = self.find_role()
        has_arrived = rank is not None and rank not in self.running and not self._is_exiting
        if rank and has_arrived:
            self.running.add(rank)
            self._job.update(rank, running=True)
            self._forget_roles()
        elif role is Role.STAND_IN or (role is Role.WRITER and self._lifecycle.client):
            roles.settled = phase, role
        return role, has_arrived

    def depart(self, *ranks: Rank) -> None:
        for rank in ranks:
            self.running.discard(rank)
            self._job.update(rank, running=False)
        self._forget_roles()

    def exit(self) -> None:
        """Let no rank arrive any more. A thread that has outlived its rank may log in that rank's name."""
        self._is_exiting = True
        self.depart(*self.running)

    def find_role(self) -> tuple[Role, Rank | None]:
        """Return the calling thread's role, and its rank if it works as one. It changes nothing."""
        lifecycle = self._lifecycle
        if lifecycle.is_over:
            return Role.WRITER if lifecycle.mock else Role.TOO_LATE, None
        named = thread_rank() or self.strategy_rank or xla_process_rank()
        # Only torch.distributed or torch's spawn may have numbered such a process. A tuner starts its trials that way.
        may_be_its_own_job = named is None and self.logger_id is not None
        if may_be_its_own_job and lifecycle.client and not self.running:
            return Role.WRITER, None
        if is_helper_process():
            return Role.STAND_IN, None
        if process.is_importing_main():
            return Role.BUFFER, None
        rank, is_written_elsewhere = named or process_rank(), self.writer is Writer.OTHER_PROCESS
        if rank:
            if rank.is_global_zero:
                return Role.WRITER, rank
            if may_be_its_own_job and not is_written_elsewhere:
                return Role.BUFFER, rank
            return Role.STAND_IN, rank
        if is_written_elsewhere or (xla.is_worker() and process.is_child()):
            return Role.STAND_IN, None
        if lifecycle.ends_here and self._job.main_run.is_on_this_host():  # one of its workers has created the run
            return Role.WRITER, None
        if self.writer is Writer.UNKNOWN or not lightning_says_rank_zero():
            return Role.BUFFER, None
        return Role.WRITER, None
