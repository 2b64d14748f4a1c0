"""Reaches other hosts through the store of torch's process group.

To use the store is no collective, so a rank without our logger hangs no other.
"""

import collections
import functools
import json
import os
import sys
import time
from concurrent.futures import Future
from typing import Any

from lightning_wandb_xla.job import outcome
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.job.status import RankStatus
from lightning_wandb_xla.rank import Rank, in_process_group
from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.log import WarningCache
from lightning_wandb_xla.util.timeouts import timeouts

#: Of each kind of cause, only the first few ranks' are read.
MOST_OF_A_KIND = 4
_MOST_CHARACTERS = 20_000
#: The files in which the host's processes find what has been read from the store.
_CAUSES, _STATUSES = "remote-causes", "remote-statuses"


def default_store() -> Any:
    """Return the process group's store, or None."""
    try:
        return sys.modules["torch.distributed"].distributed_c10d._get_default_store()
    except (ValueError, KeyError):  # another thread may be destroying the group
        return None


def store_key(name: str) -> str:
    return f"lightning_wandb_xla/{name}"


def restart_count() -> str:
    """Return how often this node's torchrun has restarted. Its store outlives that, and other nodes may count less."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


class StoreMirror:
    """Copies rank statuses between hosts through the process group's store.

    Each rank that has causes or facts keeps its status in a key of its own. It also enters itself in an index, once for
    its facts and once for each cause, which gives the causes an order that no clock could. Rank 0 reads all of that,
    and any other rank reads only what came before its own cause.

    Guaranteed: a healthy rank without facts sends nothing; a thread does all the talking, on a connection of its own;
    no call raises, or waits longer than ``timeouts.store``.
    """

    def __init__(self, folder: SharedFolder, warnings: WarningCache) -> None:
        self._folder, self._warnings = folder, warnings
        self._talking = threads.new_lock()  # only our own threads wait for it
        self._task: Future[object] | None = None
        self._due_at = 0.0
        self._is_closed = False
        self.begin_stage("")

    def begin_stage(self, stage: str) -> None:
        """Use the keys of another stage. The store outlives a stage, and its failure does not."""
        self.stage = stage
        self._store: object = None
        self._own_causes: list[Cause] = []
        self._sent: RankStatus | None = None
        self._indexed: list[str] = []
        self._read_causes: list[Cause] = []

    def reaches(self, rank: Rank | None) -> bool:
        """Whether the job has other hosts, and a store by which to reach them."""
        return rank is not None and rank.has_other_hosts and in_process_group() and not self._is_closed

    # What has been read, in any process of the host

    def causes(self) -> list[Cause]:
        return [Cause(*cause) for cause in self._folder.read(_CAUSES) or ()]

    def forget_causes(self) -> None:
        self._folder.remove(_CAUSES)

    def statuses(self) -> list[RankStatus]:
        read_at, text = self._folder.read(_STATUSES) or (0, "")
        return _parse_statuses(text if time.monotonic() < read_at + timeouts.remote_status else "")

    # Talking to the store

    def add_causes(self, status: RankStatus, causes: list[Cause]) -> None:
        """Send what has ended the rank, and read what came before it."""
        for cause in causes:
            if cause.kind == outcome.WORKER_SIGTERM:  # one host may be preempted alone
                cause = Cause(outcome.SIGTERM)
            self._own_causes.append(cause._replace(trace=cause.trace[-_MOST_CHARACTERS:]))
        self.sync(status, blocking=True)

    def sync(self, status: RankStatus, blocking: bool) -> None:
        """Send the status if it has changed, and on rank 0, read the others'."""
        is_due = time.monotonic() > self._due_at and (self._task is None or self._task.done())
        if status.rank and self.reaches(status.rank) and (blocking or is_due):
            # A round costs rank 0 more with each rank, so a large job has fewer rounds.
            self._due_at = time.monotonic() + min((status.rank.world_size or 0) / 1000, timeouts.remote_status / 2)
            self._task = threads.run_in_thread("reach the other hosts", lambda: self._exchange(status, self.stage))
        if blocking:
            self._wait()

    def _wait(self) -> None:
        if self._task is not None:
            threads.wait(self._task, timeouts.store)

    def close(self) -> None:
        """Leave no thread in the store, where Python's exit would abort it."""
        self._is_closed = True
        self._wait()

    def _exchange(self, status: RankStatus, stage: str) -> None:
        with self._talking:
            store = default_store()
            if store is None or status.rank is None or stage != self.stage:
                return
            try:
                # The default client serves one call at a time, and a stuck rank may be waiting in it. Before torch 2.8
                # there is no other.
                store = self._store = self._store or getattr(store, "clone", lambda: store)()
                index = store_key(f"{stage}/statuses")
                self._send(store, index, status.rank.global_rank, status)
                if status.rank.is_global_zero or self._own_causes:
                    self._read(store, index, stage, with_facts=status.rank.is_global_zero)
            except RuntimeError as error:
                self._is_closed = True
                reason = str(error).partition("\n")[0][:200]
                self._warnings.warn_once(
                    "store",
                    f"The process group's store has gone ({reason}), so the main run no longer hears of other hosts.",
                )

    def _send(self, store: Any, index: str, global_rank: int, status: RankStatus) -> None:
        status = status._replace(pid=0, causes=tuple(self._own_causes))
        kinds = [cause.kind for cause in status.causes] + ["facts"] * bool(status.facts)
        if kinds and status != self._sent:
            store.set(f"{index}/{global_rank}", json.dumps(status))
            self._sent = status
        for kind in kinds:  # only now, since a read of a missing key would wait for it
            if kind not in self._indexed:
                store.append(index, f"{global_rank}:{kind}\n")
                self._indexed.append(kind)

    def _read(self, store: Any, index: str, stage: str, with_facts: bool) -> None:
        if not store.check([index]):
            return
        counts: collections.Counter[str] = collections.Counter()
        causes, keys_with_facts = [], []
        for entry in store.get(index).decode().splitlines():
            rank, _, kind = entry.partition(":")
            counts[kind] += 1
            if kind == "facts":
                keys_with_facts.append(f"{index}/{rank}")
            elif counts[kind] <= MOST_OF_A_KIND:
                status = RankStatus.from_json(json.loads(store.get(f"{index}/{rank}")))
                causes += [cause for cause in status.causes if cause.kind == kind]
        if causes != self._read_causes and stage == self.stage:
            self._read_causes = causes
            self._folder.write(_CAUSES, causes)
        if with_facts and keys_with_facts:
            text = b",".join(store.multi_get(keys_with_facts)).decode()
            self._folder.write(_STATUSES, [time.monotonic(), text], remember=False)


@functools.lru_cache(maxsize=1)  # several features ask in each round
def _parse_statuses(text: str) -> list[RankStatus]:
    return [RankStatus.from_json(fields) for fields in json.loads(f"[{text}]")]
