"""Turns logged values into rows, and hands them to a sink in order. One serves all the cores of a process."""

import functools
import time
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from lightning_wandb_xla import deadline
from lightning_wandb_xla.metrics import backlog, relay, values
from lightning_wandb_xla.metrics.backlog import Entry
from lightning_wandb_xla.metrics.pending_keys import PendingKeys
from lightning_wandb_xla.metrics.snapshot import Snapshot
from lightning_wandb_xla.metrics.values import Sink
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.losses import Losses
from lightning_wandb_xla.run.rows import PLAIN, Row
from lightning_wandb_xla.run.sender import Job, Sender
from lightning_wandb_xla.upstream import xla, xla_tensors
from lightning_wandb_xla.upstream.lightning_metrics import step_key

_once = Once()
_GONE = "it was gone or had changed before its step ran. Log `.item()` of it, on every core."


def can_defer() -> bool:
    """Whether this process has XLA tensors, and a torch-xla with which they can be read later."""
    if xla.runtime() is None:
        return False
    if not xla_tensors.is_supported():
        _once("defer", "This torch-xla lacks what defer_metrics needs, so each metric is read on its own.")
    return xla_tensors.is_supported()


class Recorder:
    """Sends one logger's rows. Every core makes each call, and one that only holds the tensors has no ``sink``."""

    def __init__(self, sender: Sender, losses: Losses, pending_keys: PendingKeys, once: Once) -> None:
        self._sender, self._losses, self._pending_keys, self._once = sender, losses, pending_keys, once
        self._last_step: object = None

    @property
    def held_rows(self) -> int:
        """How many rows this process's cores have yet to read."""
        return sum(one.rows(self._losses) for one in backlog.of_all_cores()) + relay.rows_for_subclasses()

    def record(self, row: Row, core: Core, sink: Sink | None, defer: bool = False, on_every_core: bool = True) -> None:
        """Send a row with the values that it has now. We may change its ``data``."""
        if relay.rows_for_subclasses():  # they were logged earlier
            relay.of_this_core().deliver(wait=True)
        row.data.setdefault("_timestamp", time.time())
        if sink is not None:
            self._keep_pace(row.data.get(step_key(), row.step))
        if PLAIN.issuperset(map(type, row.data.values())):
            if row.on_read is not None:
                row.on_read(row.data)
            if sink is not None:
                self.after_rows(functools.partial(sink.add, row), rows=1, is_quick=True)
            return
        tensors: list[Tensor] = []
        found = values.split(row.data, tensors, defer and can_defer(), sink)
        snapshot = Snapshot(tensors, on_every_core or core.world == 1)

        def send() -> None:
            for key in found.missing(snapshot.values or []) if sink is not None else ():
                self._once(key, f"{key!r} is left out: {_GONE}")
            found.filled(snapshot.values or [], sink)
            if row.on_read is not None:
                row.on_read(row.data)
            if sink is not None:
                sink.add(row)

        keys = [key for key, slots in found.late.items() if not snapshot.pending.keys().isdisjoint(slots)]
        if keys and core.world != 1 and on_every_core:
            self._pending_keys.note(core.ordinal, keys)
        is_wanted = sink is not None or row.on_read is not None
        self.when_read(snapshot, keys, send if is_wanted else None, rows=int(sink is not None))

    def _keep_pace(self, step: object) -> None:
        if isinstance(step, Tensor) or step != self._last_step:
            self._last_step = None if isinstance(step, Tensor) else step
            self._sender.keep_pace()

    def when_read(self, snapshot: Snapshot, keys: Iterable[object], job: Job | None, rows: int) -> None:
        """Run ``job`` on the sender's thread once the snapshot has been read. Without one, the core only holds it."""
        entry = None
        if job is not None:
            entry = Entry(functools.partial(self._sender.put, job, rows), snapshot, self._losses, rows)
        backlog.of_this_core().hold(snapshot, frozenset((self, key) for key in keys), entry)

    def read_now(self, key: str, value: Any, core: Core, is_writer: bool) -> Any:
        """Return media with its tensors on the host, since wandb builds it at once. Every core reads a pending one."""
        backlog.raise_error()
        is_pending = not all(map(xla_tensors.is_computed, values.on_xla(value)))
        if is_pending and core.world != 1:
            self._pending_keys.note(core.ordinal, [key])
        return values.read_now(value) if is_writer or is_pending or xla.is_spmd() else value

    def after_rows(self, job: Job, rows: int = 0, is_quick: bool = False) -> None:
        """Run ``job`` on the sender's thread, after the rows that the caller has logged."""
        put = functools.partial(self._sender.put, job, rows, is_quick)
        backlog.of_this_core().add(Entry(put, None, self._losses, rows))

    def flush(self) -> None:
        """Give the sender each row that can be read without a sync. Our own threads do so for every core."""
        for one in backlog.of_all_cores() if deadline.in_background() else [backlog.of_this_core()]:
            one.flush()

    def wait_for_rows(self) -> None:
        self.flush()
        self._sender.flush()
