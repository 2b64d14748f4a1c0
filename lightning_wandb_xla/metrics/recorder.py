"""Turns logged values into rows, and hands them to a sink in order. One serves all the cores of a process."""

import functools
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_wandb_xla import deadline
from lightning_wandb_xla.metrics import backlog, per_core, relay, values
from lightning_wandb_xla.metrics.backlog import Entry
from lightning_wandb_xla.metrics.numbers import Numbers
from lightning_wandb_xla.metrics.pending_keys import PendingKeys
from lightning_wandb_xla.metrics.snapshot import Snapshot
from lightning_wandb_xla.metrics.values import Sink
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.losses import Losses
from lightning_wandb_xla.run.rows import PLAIN, STEP, Row
from lightning_wandb_xla.run.sender import Job, Sender
from lightning_wandb_xla.upstream import xla, xla_tensors

_GONE = "it was gone or had changed before its step ran. Log `.item()` of it, on every core."


class Recorder:
    """Every core makes each call. ``sink`` is None on all but the writer."""

    def __init__(
        self, sender: Sender, losses: Losses, pending_keys: PendingKeys, once: Once, defer: Callable[[], bool]
    ) -> None:
        self._sender, self._losses, self._pending_keys = sender, losses, pending_keys
        self._once, self._defer = once, defer
        self._last_step: object = None

    def defers(self) -> bool:
        if not self._defer() or xla.runtime() is None:
            return False
        if not xla_tensors.is_supported():
            self._once("defer", "This torch-xla lacks what defer_metrics needs, so each metric is read on its own.")
            return False
        return True

    @property
    def held_rows(self) -> int:
        """Of all the cores."""
        return sum(one.rows(self._losses) for one in backlog.of_all_cores()) + relay.owed_to(self)

    def record(
        self,
        row: Row,
        core: Core,
        sink: Sink | None,
        own: tuple[per_core.Source, dict[str, Any]] | None = None,
        on_every_core: bool = True,
    ) -> None:
        """We may change the row's ``data``. ``own`` holds the calling core's values, for ``per_core``."""
        if relay.owed_to(self):  # a subclass has not had its earlier rows yet
            relay.of_this_core().deliver(wait=True)
        row.data.setdefault("_timestamp", time.time())
        if sink is not None:
            self._keep_pace(row.data.get(STEP, row.step))
        if own is None and PLAIN.issuperset(map(type, row.data.values())):
            if sink is not None:
                self.after_rows(functools.partial(sink.add, row), rows=1, is_quick=True)
            return
        defer, tensors = self.defers(), list[Tensor]()
        main = values.split(row.data, tensors, defer, sink)
        if own is not None:
            own_data = {**own[1], **own[0].vitals(), "_timestamp": row.data["_timestamp"]}
            mine = values.split(own_data, tensors, defer, None)
        snapshot = Snapshot(tensors, on_every_core or core.world == 1)

        def send() -> None:
            read = snapshot.values or []
            if sink is not None:
                for key in main.missing(read):
                    self._once(key, f"{key!r} is left out: {_GONE}")
                main.filled(read, sink)
                sink.add(row)
            if own is not None:
                own[0].send(mine.filled(read, None))

        keys = frozenset(key for key, slots in main.late.items() if not snapshot.pending.keys().isdisjoint(slots))
        if keys and core.world != 1 and on_every_core:
            self._pending_keys.note(core.ordinal, keys)
        self.when_read(snapshot, keys, core, send if sink is not None or own is not None else None, rows=1)

    def _keep_pace(self, step: object) -> None:
        if isinstance(step, Tensor) or step != self._last_step:
            self._last_step = None if isinstance(step, Tensor) else step
            self._sender.keep_pace()

    def when_read(self, snapshot: Snapshot, keys: frozenset[Any], core: Core, job: Job | None, rows: int) -> None:
        """Run ``job`` on the sender's thread once the snapshot has been read. Without one, the core only holds it."""
        entry = None
        if job is not None:
            entry = Entry(functools.partial(self._sender.put, job, rows), snapshot, self._losses, rows)
        self._hold(snapshot, keys, core, entry)

    def read_later(self, numbers: Numbers, core: Core, purpose: str, is_wanted: bool) -> None:
        """Every core calls it, so that all hold the same tensors."""
        keys = frozenset((purpose, numbers.late[index]) for index in numbers.snapshot.pending)
        entry = Entry(lambda: None, numbers.snapshot, self._losses, rows=0)
        self._hold(numbers.snapshot, keys, core, entry if is_wanted else None)

    def _hold(self, snapshot: Snapshot, keys: frozenset[Any], core: Core, entry: Entry | None) -> None:
        if snapshot.is_unread:
            backlog.of_this_core().hold(snapshot, frozenset((self, key) for key in keys), core.world == 1, entry)
        elif entry is not None:  # it has no tensors
            backlog.of_this_core().add(entry)

    def read_now(self, key: str, value: Any, core: Core, is_writer: bool) -> Any:
        """For media, which wandb builds at once and with tensor operations. A pending tensor is read on every core."""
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
