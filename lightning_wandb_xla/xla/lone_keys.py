"""Warns of a pending tensor that one rank logs and the others do not. That rank then runs a graph of its own.

A collective could tell, but would itself hang. So each PJRT thread puts such keys into its status, and compares them
with those of the host's other ranks once these have had time to log them too.
"""

import collections
import math
import time
from collections.abc import Sequence

from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.rank import Rank, thread_rank
from lightning_wandb_xla.session.plugins import Plugin
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.util import process, xla
from lightning_wandb_xla.util.timeouts import timeouts

_FACT = "pending keys"
_MOST_KEYS = 200


def note(session: Session, keys: Sequence[str]) -> None:
    """Say that the caller has logged pending tensors under these keys."""
    rank = thread_rank()
    if keys and rank and xla.runtime().local_device_count() > 1:  # else no other rank shares the job's folder
        session.plugin(LoneKeys).note(rank, keys)


class LoneKeys(Plugin):
    """Checks each new key once: after ``timeouts.lone_key``, or as the worker exits if that is sooner."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._keys: dict[Rank, set[str]] = collections.defaultdict(set)
        self._unchecked: collections.deque[tuple[float, Rank, set[str]]] = collections.deque()
        # torch-xla's pool lets no worker exit before all have returned.
        process.at_child_exit(self._check)

    def note(self, rank: Rank, keys: Sequence[str]) -> None:
        known = self._keys[rank]
        new = set(map(str, keys)) - known
        if new and len(known) < _MOST_KEYS:
            known |= new
            self.session.job.set_fact(rank, _FACT, list(known))
            self._unchecked.append((time.monotonic() + timeouts.lone_key, rank, new))

    def on_tick(self, client: RunClient | None) -> None:
        self._check(time.monotonic())

    def _check(self, now: float = math.inf) -> None:
        job = self.session.job
        while self._unchecked and self._unchecked[0][0] < now:
            _, rank, keys = self._unchecked.popleft()
            others = [status.facts.get(_FACT, ()) for status in job.local_statuses() if status.rank != rank]
            alone = keys.difference(*others)
            # Ranks that each log a key of their own, such as "loss/3", hold the same tensors all the same.
            has_most = max(map(len, others), default=0) < len(self._keys[rank])
            if alone and has_most and not job.outcome().has_ended_early:  # or the others may not have come as far
                self.session.warnings.warn_once(
                    _FACT,
                    f"Only core {rank.global_rank} logged {min(alone)!r}, a tensor that had not been computed yet. So"
                    " it runs a graph that the other cores do not, which can hang a TPU. Make the call on every core,"
                    " with no rank check around it: the logger picks the core that writes.",
                )
