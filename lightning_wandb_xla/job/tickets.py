"""Tells the ranks of all hosts what ended the job first, through the process group's store.

A rank that fails or gets SIGTERM draws a number from the store before it lets go of its peers, so the numbers give an
order that no clock could. Guaranteed: a healthy rank sends nothing; only the first few store their cause; no call
raises, or waits longer than ``DEADLINE``.
"""

import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import failures, notes, outcome
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.upstream import torch

DEADLINE = 2.0
#: Tickets have one digit, so that their notes sort by name.
MOST_TICKETS, _MOST_CHARACTERS = 9, 20_000


def has_store(core: Core | None) -> bool:
    """Whether the job has other hosts, and a store by which to reach them."""
    return core is not None and core.has_other_hosts and torch.in_process_group()


def warn_of_lost_store(once: Once, error: Exception) -> None:
    reason = str(error).partition("\n")[0][:200]
    once("store", f"The process group's store has gone ({reason}), so the main run no longer hears of other hosts.")


class Tickets:
    """One process's part, for one logger."""

    def __init__(self, folder: SharedFolder, once: Once) -> None:
        self._folder, self._once = folder, once
        #: What the ranks call the stage in the store. The store outlives a stage, and its failure does not.
        self.stage = ""
        self._sent: set[tuple[str, bool]] = set()
        self._read: set[str] = set()
        self._is_lost = False
        self._poll: Future[None] | None = None
        self._lock = threading.RLock()

    def tell(self, core: Core | None, cause: Cause) -> None:
        """Send what has ended the caller, and note what came before it. Call it before the cause is noted here."""
        sent = self.stage, cause.kind == outcome.SIGTERM
        if core is None or not has_store(core) or sent in self._sent:
            return
        self._sent.add(sent)
        # A process that has died, or a launcher, could not tell of itself.
        earlier = failures.on_this_host(self._folder)[:1]
        causes = [one._replace(trace=one.trace[-_MOST_CHARACTERS:]) for one in (*earlier, cause)]

        def exchange(store: Any) -> None:
            if (ticket := store.add(self._key("count"), 1)) <= MOST_TICKETS:
                store.set(self._key(ticket), json.dumps(causes))
            self._fetch(store, MOST_TICKETS if core.ordinal == 0 else 1)

        deadline.wait(self._start(exchange), DEADLINE)

    def poll(self, core: Core | None) -> None:
        """On the writer, begin to note what others have told, unless the last look is still going on."""
        with self._lock:
            if core is not None and core.ordinal == 0 and has_store(core) and (self._poll is None or self._poll.done()):
                self._poll = self._start(functools.partial(self._fetch, most=MOST_TICKETS))

    def wait(self) -> None:
        if (poll := self._poll) is not None:
            deadline.wait(poll, DEADLINE)

    def _key(self, name: object) -> str:
        return torch.store_key(f"{self.stage}/tickets/{name}")

    def _fetch(self, store: Any, most: int) -> None:
        for ticket in range(1, min(most, store.add(self._key("count"), 0)) + 1):
            if (key := self._key(ticket)) not in self._read and store.check([key]):
                self._folder.post(notes.TOLD.of(ticket), json.loads(store.get(key)), keep=False)
                self._read.add(key)

    def _start(self, work: Callable[[Any], None]) -> Future[None]:
        def task() -> None:
            try:
                if not self._is_lost and (store := torch.default_store()) is not None:
                    work(store)
            except RuntimeError as error:
                self._is_lost = True
                warn_of_lost_store(self._once, error)

        return deadline.start(task)
