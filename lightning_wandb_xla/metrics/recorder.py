"""Turns logged values into rows, and hands them to a sink in order. One serves all the cores of a process."""

import collections
import functools
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_wandb_xla import nested
from lightning_wandb_xla.metrics import deferred, per_core, relay, values
from lightning_wandb_xla.metrics.alone import PendingKeys
from lightning_wandb_xla.metrics.deferred import Backlog, Entry, Peek, Reading
from lightning_wandb_xla.metrics.numbers import Numbers
from lightning_wandb_xla.metrics.values import Sink
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.rows import PLAIN, STEP, Row
from lightning_wandb_xla.run.sender import Job, Sender
from lightning_wandb_xla.upstream import xla


class Recorder:
    """Every core makes each call. ``sink`` is None on all but the writer."""

    def __init__(self, sender: Sender, pending_keys: PendingKeys, once: Once, defer: Callable[[], bool]) -> None:
        self._sender, self._pending_keys, self._once, self._defer = sender, pending_keys, once, defer
        self._backlogs: dict[int, Backlog] = collections.defaultdict(Backlog)
        self._last_step: object = None

    def defers(self) -> bool:
        if not self._defer() or xla.runtime() is None:
            return False
        if not xla.can_defer():
            self._once("defer", "This torch-xla lacks what defer_metrics needs, so each metric is read on its own.")
            return False
        return True

    @property
    def held_rows(self) -> int:
        """Of all the cores."""
        return sum(backlog.rows for backlog in list(self._backlogs.values())) + relay.owed_to(self)

    def is_waiting_for_a_sync(self) -> bool:
        return bool(self._backlogs.get(deferred.this_core()))

    def record(
        self, row: Row, core: Core, sink: Sink | None, own: tuple[per_core.Source, dict[str, Any]] | None = None
    ) -> None:
        """We may change the row's ``data``. ``own`` holds the calling core's values, for ``per_core``."""
        if relay.owed_to(self):  # a subclass has not had its earlier rows yet
            relay.of_this_core().deliver(wait=True)
        row.data.setdefault("_timestamp", time.time())
        if sink is not None:
            self._keep_pace(row.data.get(STEP, row.step))
        if own is None and not self._backlogs and PLAIN.issuperset(map(type, row.data.values())):
            if sink is not None:
                self._sender.put(functools.partial(sink.add, row), is_quick=True)
            return
        defer, tensors = self.defers(), list[Tensor]()
        main = values.split(row.data, tensors, defer, sink)
        if own is not None:
            mine = values.split(
                {**own[1], **own[0].vitals(), "_timestamp": row.data["_timestamp"]}, tensors, defer, None
            )
        is_wanted = sink is not None or own is not None
        reading = Reading(tensors, will_read=is_wanted) if tensors else None

        def send() -> None:
            read = reading.read() if reading else []
            if sink is not None:
                main.filled(read, sink)
                sink.add(row)
            if own is not None:
                own[0].send(mine.filled(read, None))

        if not defer:
            if is_wanted:
                self._sender.put(send)
            return
        pending = set(reading.pending() if reading else ())
        keys = frozenset(key for key, slots in main.late.items() if not pending.isdisjoint(slots))
        if keys and core.world != 1:
            self._pending_keys.note(core.ordinal, keys)
        entry = Entry(functools.partial(self._sender.put, send) if is_wanted else None, reading, keys)
        self._backlogs[deferred.this_core()].add(entry, is_only_core=core.world == 1)

    def _keep_pace(self, step: object) -> None:
        if isinstance(step, Tensor) or step != self._last_step:
            self._last_step = None if isinstance(step, Tensor) else step
            self._sender.keep_pace()

    def read_soon(self, numbers: Numbers) -> None:
        """Their tensors are computed. Not until the next sync, since by then a row may have brought them along."""

        def read() -> None:
            numbers.reading.read()

        def start() -> None:
            if not numbers.reading.is_read():
                self._sender.put(read, rows=0)

        numbers.reading.hand_over()
        xla.after_next_sync(start)

    def read_when_computed(self, numbers: Numbers, core: Core, is_wanted: bool) -> None:
        """Every core calls it, so that all hold the same pending tensors."""
        send = functools.partial(self.read_soon, numbers) if is_wanted else None
        keys = frozenset((Numbers, key) for key in numbers.keys)  # a row has the same keys in the same step
        self._backlogs[deferred.this_core()].add(Entry(send, numbers.reading, keys, rows=0), core.world == 1)

    def read_now(self, key: str, value: Any, core: Core, is_writer: bool) -> Any:
        """For media, which wandb builds at once and with tensor operations. A pending tensor is read on every core."""
        is_pending = not all(map(xla.is_computed, values.on_xla(value)))
        if is_pending and core.world != 1:
            self._pending_keys.note(core.ordinal, [key])
        return values.read_now(value) if is_writer or is_pending or xla.is_spmd() else value

    def record_alone(self, row: Row, core: Core, sink: Sink) -> None:
        """For a writer that may be the only core to log: it keeps no pending tensor alive that the user does not."""

        def peek(leaf: Any) -> Any:
            return Peek(leaf, hold=False) if isinstance(leaf, Tensor) and xla.holds(leaf) else leaf

        if core.world != 1 and self.defers():
            pending = [key for key, value in row.data.items() if not all(map(xla.is_computed, values.on_xla(value)))]
            if peeks := {key: nested.map_leaves(row.data.pop(key), peek) for key in pending}:
                self.after_sync(functools.partial(self._read_peeks, peeks, row.step, sink), sends=True, is_shared=False)
        self.record(row, core, sink)

    def _read_peeks(self, peeks: dict[str, Any], step: int | None, sink: Sink) -> Job:
        row, tensors = Row({}, step, commit=False), list[Tensor]()
        for key, value in peeks.items():
            if all(leaf.computed() is not None for leaf in nested.leaves(value) if isinstance(leaf, Peek)):
                row.data[key] = nested.map_leaves(
                    value, lambda leaf: leaf.computed() if isinstance(leaf, Peek) else leaf
                )
            else:
                self._once(
                    key, f"{key!r} is left out: it was gone before its step ran. Log `.item()` of it, on every core."
                )
        found, reading = values.split(row.data, tensors, True, sink), Reading(tensors, will_read=True)
        reading.hand_over()

        def send() -> None:
            found.filled(reading.read(), sink)
            sink.add(row)

        return send

    def after_sync(self, work: Callable[[], Job | None], sends: bool, is_shared: bool) -> None:
        """Call ``work`` after the next sync. The job that it returns goes ahead of all that is logged until then."""
        backlog, jobs = self._backlogs[deferred.this_core()], list[Job | None]()

        def run() -> None:
            try:
                jobs.append(work())
            finally:
                jobs.append(None)  # if the device's error came out of it, later rows must not wait for ever
            backlog.release()

        def send() -> None:
            if jobs[0] is not None:
                self._sender.put(jobs[0])

        xla.after_next_sync(run)
        backlog.add(Entry(send if sends else None, is_done=lambda: bool(jobs), is_shared=is_shared))

    def after_rows(self, job: Job, rows: int = 0) -> None:
        """Run ``job`` on the sender's thread, after the rows that the caller has logged."""
        put = functools.partial(self._sender.put, job, rows)
        self._backlogs[deferred.this_core()].add(Entry(put, rows=rows)) if self._backlogs else put()

    def compute_the_rest(self) -> None:
        """As a core leaves. Every core has to call it."""
        if backlog := self._backlogs.get(deferred.this_core()):
            backlog.sync()

    def drop_the_rest(self) -> int:
        """Returns how many of the calling core's rows were still pending."""
        backlog = self._backlogs.get(deferred.this_core())
        return backlog.drop_pending() if backlog else 0
