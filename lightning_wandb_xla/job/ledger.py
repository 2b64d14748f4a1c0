"""Tells the ranks of all hosts what ended the job first, through the process group's store.

A rank that fails or gets SIGTERM appends that to one key before it lets go of its peers, which gives an order that no
clock could. Guaranteed: a healthy rank sends nothing; only the first few errors of each kind are stored; no call
raises, or waits longer than ``DEADLINE``.
"""

import json
import os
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
MOST_OF_A_KIND, _MOST_CHARACTERS = 4, 20_000


def has_store(core: Core | None) -> bool:
    """Whether the job has other hosts, and a store by which to reach them."""
    return core is not None and core.has_other_hosts and torch.in_process_group()


def warn_of_lost_store(once: Once, error: Exception) -> None:
    reason = str(error).partition("\n")[0][:200]
    once("store", f"The process group's store has gone ({reason}), so the main run no longer hears of other hosts.")


class Ledger:
    """One process's part, for one logger."""

    def __init__(self, folder: SharedFolder, once: Once) -> None:
        self._folder, self._once = folder, once
        #: What the ranks call the stage in the store. The store outlives a stage, and its failure does not.
        self.stage = ""
        self._sent: set[tuple[str, bool]] = set()
        #: The stage, and how many bytes it had when they were last noted.
        self._noted = "", 0
        self._is_closed = False
        self._poll: Future[None] | None = None
        self._lock = threading.RLock()

    def begin(self, stage: str) -> None:
        """Go on to a new stage. A rank may have told of the last one's failure after that was cleared."""
        with self._lock:
            self.stage = stage
            self._folder.remove(notes.TOLD.of(os.getpid()))

    def tell(self, core: Core | None, cause: Cause) -> None:
        """Send what has ended the caller, and note what came before it. Call it before the cause is noted here."""
        sent = self.stage, cause.kind == outcome.SIGTERM
        if not has_store(core) or self._is_closed or sent in self._sent:
            return
        self._sent.add(sent)
        # A sibling that has died could not tell of itself.
        earlier = [one for one in failures.on_this_host(self._folder)[:1] if one.kind == outcome.DEATH]
        causes = [*earlier, cause._replace(trace=cause.trace[-_MOST_CHARACTERS:])]

        def exchange(store: Any) -> None:
            kept = [one for one in causes if not one.line or store.add(self._key(one.kind), 1) <= MOST_OF_A_KIND]
            store.append(self._key("causes"), "".join(f"{json.dumps(one)}\n" for one in kept))
            self._fetch(store)

        deadline.wait(self._start(exchange), DEADLINE)

    def poll(self, core: Core | None) -> None:
        """Begin to note what others have told, unless the last look is still going on."""
        with self._lock:
            if has_store(core) and not self._is_closed and (self._poll is None or self._poll.done()):
                self._poll = self._start(self._fetch)

    def wait(self) -> None:
        if (poll := self._poll) is not None:
            deadline.wait(poll, DEADLINE)

    def close(self) -> None:
        """Leave no thread in the store, where Python's exit would abort it."""
        with self._lock:
            self._is_closed = True
        self.wait()

    def _key(self, name: str) -> str:
        return torch.store_key(f"{self.stage}/ledger/{name}")

    def _fetch(self, store: Any) -> None:
        stage, key = self.stage, self._key("causes")
        text = store.get(key) if store.check([key]) else b""
        with self._lock:
            if text and stage == self.stage and (stage, len(text)) != self._noted:
                self._noted = stage, len(text)
                self._folder.post(notes.TOLD.of(os.getpid()), list(map(json.loads, text.splitlines())), keep=False)

    def _start(self, work: Callable[[Any], None]) -> Future[None]:
        def task() -> None:
            try:
                if (store := torch.default_store()) is not None:
                    work(store)
            except RuntimeError as error:
                self._is_closed = True
                warn_of_lost_store(self._once, error)

        return deadline.start(task)
