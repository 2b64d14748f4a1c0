"""One logger's view of the job's other processes."""

import contextlib
import os
import sys
import time

from lightning_wandb_xla.job import outcome
from lightning_wandb_xla.job.discovery import RunDiscovery
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.outcome import Cause, Outcome
from lightning_wandb_xla.job.status import RankStatus
from lightning_wandb_xla.job.store import StoreMirror, default_store, store_key
from lightning_wandb_xla.rank import Rank, thread_rank
from lightning_wandb_xla.util import nested, process, threads, xla
from lightning_wandb_xla.util.log import WarningCache


class Job:
    """Keeps this process's statuses, and reads the others'. Nothing here raises, or adds a collective."""

    def __init__(self, path: str, warnings: WarningCache) -> None:
        self.folder = SharedFolder(path)
        self.main_run = RunDiscovery(self.folder, "main-run")
        #: The run in which a host that cannot reach the main run keeps its own values.
        self.host_run = RunDiscovery(self.folder, "host-run")
        self.mirror = StoreMirror(self.folder, warnings)
        self._own: dict[str, RankStatus] = {}
        self._lock = threads.new_lock()
        #: A roll call keeps its key in the store, though a stage may begin between the answer and the question.
        self._roll_call_keys: dict[int, str] = {}

    # Statuses

    def own_status(self, rank: Rank | None) -> RankStatus:
        """Return the status of one of this process's ranks, or with None, that of the process as a whole."""
        status = self._own.get(_file_of(rank)) or RankStatus(rank, os.getpid())
        return status._replace(rank=rank, is_mirrored=self.mirror.reaches(rank))

    def update(self, rank: Rank | None, **changes: object) -> None:
        with self._lock:
            status = self._own[_file_of(rank)] = self.own_status(rank)._replace(**changes)  # type: ignore[arg-type]
            self.folder.write(_file_of(rank), status)

    def set_fact(self, rank: Rank | None, name: str, value: object) -> None:
        """Put a plugin's plain data into the rank's status. Rank 0 hears of another host's at the next tick or two."""
        with self._lock:
            facts = self.own_status(rank).facts
            if facts.get(name) != value:
                self.update(rank, facts={**facts, name: value})

    def sync(self, rank: Rank | None, blocking: bool) -> None:
        """Exchange statuses with the other hosts, if a store reaches them."""
        self.mirror.sync(self.own_status(rank), blocking)

    def local_statuses(self) -> list[RankStatus]:
        return [RankStatus.from_json(fields) for fields in self.folder.read_all("status-").values()]

    def statuses(self) -> dict[int, RankStatus]:
        """Return the status of each of this host's ranks and, on rank 0's host, of each other rank that has facts."""
        found = [*self.mirror.statuses(), *self.local_statuses()]
        return {status.rank.global_rank: status for status in found if status.rank}

    def running(self) -> list[RankStatus]:
        """Return the statuses of this host's ranks that are at work."""
        return [status for status in self.local_statuses() if status.running and process.is_alive(status.pid)]

    def has_other_hosts(self) -> bool:
        """Whether a rank of this host has said that there are."""
        return any(status.rank and status.rank.has_other_hosts for status in self.local_statuses())

    # What has ended the job

    def add_cause(self, rank: Rank | None, cause: Cause) -> None:
        """Note an error or a signal. Of each, a rank's first counts: its ``SystemExit`` would not name the cause."""
        cleared_at = self._cleared_at()
        earlier = [one for one in self.own_status(rank).causes if one.at > cleared_at]
        alike = [one for one in earlier if one.kind != outcome.DEATH and one.is_signal == cause.is_signal]
        if rank is None and not cause.is_signal:  # the script has caught the earlier one
            earlier = [one for one in earlier if one not in alike]
        elif alike:
            return
        # The time is taken afterwards, so that a process which died of SIGTERM has noted that earlier.
        before = self._local_causes()
        deaths = [one for one in before if one.kind == outcome.DEATH]
        new = [one._replace(at=time.monotonic()) for one in (*deaths, cause)]
        if self.mirror.reaches(rank):
            # This comes first, so that the run never shows an echo whose cause is known. A death is told only if
            # nothing came before it, since it may be the doing of whoever stops the job.
            self.mirror.add_causes(self.own_status(rank), [*(one for one in deaths if one is before[0]), cause])
        if cause.kind != outcome.UNWINDING:
            self.update(rank, causes=(*earlier, *new))

    def outcome(self, is_settled: bool = True) -> Outcome:
        """Judge the job. Until it ``is_settled``, one worker's SIGTERM may turn out to be the whole job's."""
        own = self._local_causes()
        return outcome.judge(self.mirror.causes(), own, bool(own) and self.has_other_hosts(), is_settled)

    def clear_causes(self) -> None:
        """Forget all that has failed so far, and the ranks whose processes are gone."""
        self.folder.write("cleared", time.monotonic())
        self.mirror.forget_causes()
        for status in self.local_statuses():
            if status.rank and not process.is_alive(status.pid):
                self.folder.remove(_file_of(status.rank))

    def _cleared_at(self) -> float:
        return self.folder.read("cleared") or 0

    def _local_causes(self) -> list[Cause]:
        """Return what has been noted on this host, in its order, and then the deaths."""
        statuses = self.local_statuses()
        gone = {status.pid for status in statuses if status.running and not process.is_alive(status.pid)}
        if gone:  # they may have said more before they went
            statuses = self.local_statuses()
        cleared_at = self._cleared_at()
        noted = [cause for status in statuses for cause in status.causes if cause.at > cleared_at]
        dead = [(status.rank, status.pid) for status in statuses if status.rank and status.running]
        deaths = [outcome.death(rank.global_rank, self.note_signal(pid)) for rank, pid in dead if pid in gone]
        return sorted(noted, key=lambda cause: cause.at) + deaths

    def note_signal(self, pid: int, number: int = 0) -> int:
        """Return the signal that has killed a process, or 0. It is noted, since the system soon forgets it."""
        number = number or self.folder.read(f"signal-{pid}") or process.fatal_signal(pid)
        if number:
            self.folder.write(f"signal-{pid}", number)
        return number

    # Roll calls

    def note_did(self, name: object) -> None:
        """Say that the calling rank has done something, for ``all_ranks_did``. Each rank says so once."""
        rank, key = thread_rank(), self._roll_call(name)
        if rank:
            self.folder.write(f"{key}-by-{rank.global_rank}")
        else:
            with contextlib.suppress(RuntimeError, AttributeError):  # there is no store, so not all have answered
                default_store().add(key, 1)

    def all_ranks_did(self, name: object) -> bool:
        """Whether every rank has called ``note_did`` with this name. The first to ask decides for all.

        For PJRT threads that means the ranks of this host, and for any other caller, those of the process group.
        """
        key = self._roll_call(name)
        try:
            if thread_rank() is None:
                store = default_store()
                have_all = store.add(key, 0) == sys.modules["torch.distributed"].get_world_size()
                return store.compare_set(f"{key}/decided", "", str(have_all)) == b"True"
            have_all = len(self.folder.read_all(f"{key}-by-")) == xla.runtime().local_device_count()
            with contextlib.suppress(FileExistsError):  # a link comes into being together with its content
                os.symlink(str(have_all), self.folder.path / key)
            return os.readlink(self.folder.path / key) == "True"
        except (OSError, RuntimeError, AttributeError):
            return False

    def _roll_call(self, name: object) -> str:
        rank, checksum = thread_rank(), nested.checksum(name)
        if rank is None:
            return self._roll_call_keys.setdefault(checksum, store_key(f"{self.mirror.stage}/did-{checksum}"))
        return f"did-{process.launch_number(rank.local_rank)}-{checksum}"


def _file_of(rank: Rank | None) -> str:
    return f"status-{rank.global_rank}" if rank else f"status-of-process-{os.getpid()}"
