"""A session that takes tensors. This is what the framework adapters hold."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_wandb_xla.metrics import per_core, steps, values, watch
from lightning_wandb_xla.metrics.deferred import Entry, Glance, Lane, Reading
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run import failures
from lightning_wandb_xla.run.board import Board
from lightning_wandb_xla.run.link import Link
from lightning_wandb_xla.run.rows import PLAIN, STEP, Row
from lightning_wandb_xla.run.session import Session
from lightning_wandb_xla.upstream import lightning, xla

_ALONE = Core(0, 1, 0, 0)


class Recorder(Session):
    TRAVELS = (*Session.TRAVELS, "defer")
    defer = True

    def __init__(self, key: str, init: dict[str, Any]) -> None:
        super().__init__(key, init)
        #: The logger shares this list, and carries it to the workers.
        self.watches: list[watch.Watch] = []

    def _reset(self) -> None:
        super()._reset()
        self._lanes: dict[int, Lane] = collections.defaultdict(Lane)
        self._senders: dict[int, per_core.Sender] = {}
        self._last_step: object = None
        #: The board whose per-core rows this process writes to this run.
        self._collects: Board | None = None
        self._companion: Recorder | None = None
        steps.listen(self)

    def defers(self) -> bool:
        """Under SPMD a read can be a collective, so every host has to make it."""
        if not self.defer or (runtime := xla.runtime()) is None or runtime.is_spmd():
            return False
        if not xla.can_defer():
            self.once("defer", "This torch-xla lacks what defer_metrics needs, so each metric is read on its own.")
            return False
        return True

    def lane(self) -> Lane:
        return self._lanes[(cores.thread_core() or _ALONE).ordinal]

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        if not isinstance(data, Mapping):
            raise TypeError("wandb.log must be passed a dictionary")
        self.record(Row(dict(data), step, commit))

    def log_alone(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> None:
        """For a caller that may be the only core to log: it keeps no pending tensor alive that the user does not."""
        if (link := self.writer()) is not None and (self.core() or _ALONE).world != 1 and self.defers():
            tensors = {key: value for key, value in data.items() if isinstance(value, Tensor) and xla.holds(value)}
            glances = {key: Glance(value, hold=False) for key, value in tensors.items() if not xla.is_computed(value)}
            if glances:
                self.after_sync(functools.partial(self._read_glances, glances, step, link), shared=False)
                data = {key: value for key, value in data.items() if key not in glances}
        if link is not None or self.core() is None:
            self.log(data, step, commit)

    def _read_glances(self, glances: dict[str, Glance], step: int | None, link: Link) -> Callable[[], None]:
        row, tensors = Row({}, step, commit=False), list[Tensor]()
        for key, glance in glances.items():
            if (tensor := glance.computed()) is not None:
                row.data[key] = tensor
            else:
                self.once(
                    key, f"{key!r} is left out: it was gone before its step ran. Log `.item()` of it, on every core."
                )
        found, reading = values.split(row.data, tensors, True, link), Reading(tensors, will_read=True)

        def send() -> None:
            found.filled(reading.read(), link)
            link.history.add(row)

        return send

    def after_sync(self, work: Callable[[], Callable[[], None] | None], shared: bool) -> None:
        """Call ``work`` after the next sync. The job that it returns goes ahead of all that is logged until then."""
        lane, jobs = self.lane(), []

        def run() -> None:
            jobs.append(work())
            lane.release()

        def send() -> None:
            if jobs[0] is not None:
                self.outbox.put(jobs[0])

        xla.after_next_sync(run)
        lane.add(Entry(lambda: bool(jobs), send if self.link and self.writer() else None, shared))

    def record(self, row: Row, own: dict[str, Any] | None = None) -> None:
        """Log a row, whose ``data`` we may change. ``own`` holds the calling core's values, for ``per_core``."""
        link = self.writer()
        if link is None and self._declines(row):
            return
        row.data.setdefault("_timestamp", time.time())
        if own is None and not self._lanes and PLAIN.issuperset(map(type, row.data.values())):
            if link is not None:
                self.outbox.put(functools.partial(link.history.add, row))
            return
        self._record_tensors(row, own, link)

    def _declines(self, row: Row) -> bool:
        core = self.core()
        if self.finished:
            if core is None or core.ordinal == 0:
                self.once("finished", "This logger's run has been finished, so what is logged now is not recorded.")
            return core is None  # a core goes on holding what the others hold: they may not know
        if core is None:
            self.remember("log", {"_timestamp": time.time(), **row.data}, row.step, row.commit)
            return True
        return cores.is_helper_process()

    def _record_tensors(self, row: Row, own: dict[str, Any] | None, link: Link | None) -> None:
        core, defer, step = self.core() or _ALONE, self.defers(), row.data.get(STEP)
        tensors: list[Tensor] = []
        main = values.split(row.data, tensors, defer, link)
        sender = mine = None
        if own is not None and not self.finished:
            sender = self._senders.setdefault(core.ordinal, per_core.Sender(core.ordinal))
            mine = values.split({**own, **sender.vitals(), "_timestamp": row.data["_timestamp"]}, tensors, defer, None)
            if core.ordinal == 0 and link is not None:
                self._collects = self.board
        wanted = link is not None or sender is not None
        reading = Reading(tensors, will_read=wanted) if tensors else None

        def send() -> None:
            read = reading.read() if reading else []
            if link is not None:
                main.filled(read, link)
                link.history.add(row)
            if sender is not None and mine is not None:
                sender.send(self.board, mine.filled(read, None))

        if not defer:
            if wanted:
                self.outbox.put(send)
            return
        lane = self.lane()
        # With one core a sync is always safe, and an evaluation loop may never make one.
        if core.world == 1 and (isinstance(step, Tensor) or step is not None and step != self._last_step):
            lane.sync()
            self._last_step = None if isinstance(step, Tensor) else step
        lane.add(Entry(lambda: reading is None or reading.ready, self.queued(send) if wanted else None))

    def enqueue(self, job: Callable[[], None]) -> None:
        if self._lanes:
            self.lane().add(Entry(lambda: True, self.queued(job)))
        else:
            self.outbox.put(job)

    def needs_a_common_sync(self) -> bool:
        return bool(self._lanes) and bool(self.lane().held) and (self.core() or _ALONE).world != 1

    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        for model in models if isinstance(models, list | tuple) else [models]:
            watch.add(self.watches, self, model, log, log_freq, log_graph)

    def unwatch(self, models: Any = None) -> None:
        chosen = [lightning.unwrapped(model) for model in (models if isinstance(models, list | tuple) else [models])]
        for one in watch.of_this_core(self):
            if models is None or one.model in chosen:
                one.stop()

    def queued(self, job: Callable[[], None]) -> Callable[[], None]:
        return lambda: self.outbox.put(job)

    def before_step(self, optimizer: Optimizer) -> None:
        pass

    def after_step(self, optimizer: Optimizer) -> None:
        if self._outbox is None:
            return
        core = self.core() or _ALONE
        if sender := self._senders.get(core.ordinal):
            sender.stepped()
        if core.ordinal == 0:
            self._outbox.keep_pace()

    def settle(self, error: BaseException | None) -> None:
        core = self.core() or _ALONE
        if lane := self._lanes.get((cores.thread_core() or _ALONE).ordinal):
            # After an exception the other cores would not join a sync. Otherwise they hold the same, and will.
            if error is None or core.world == 1:
                with contextlib.suppress(RuntimeError):
                    lane.sync()
            for _ in range(lane.drop_pending()):
                self.lose("their step had not run when the core stopped")
        collector = self._companion if core.local == 0 and self._companion else self if core.ordinal == 0 else None
        if collector is not None and collector._collects is not None:
            self.flush()
            if error is None:
                per_core.wait_for_others(self.board, core.ordinal)
            collector._collect()
            collector.flush()

    # Per-core rows

    def tick(self) -> None:
        super().tick()
        self._collect()

    def _collect(self) -> None:
        if self._collects is not None and (link := self.link) is not None:
            per_core.collect(self._collects, lambda row: self.outbox.put(functools.partial(link.history.add, row)))

    def _companion_session(self, init: dict[str, Any]) -> "Recorder":
        if self._companion is None:
            self._companion = Recorder(f"{self.board.key}-companion", init)
            self._companion._collects, self._companion.service = self.board, self.service
            if self.owned:
                self._companion.own()
            self._companion.board.create()
        return self._companion

    def open_companion(self, host: int) -> None:
        """On the first core of a host that is not the writer's."""
        if (main := self.identity(wait=False)) is None:
            return
        shared: dict[str, Any] = {
            name: self.init[name] for name in ("dir", "mode", "settings", "tags") if name in self.init
        }
        names = {"id": f"{main.id}-host{host}", "name": f"{main.name or main.id}-host{host}"}
        where = {"project": main.project, "entity": main.entity, "group": main.group or main.id}
        companion = self._companion_session({**shared, **names, **where, "job_type": "per_core"})
        companion.open()

    def wrap_up(self) -> None:
        if self.per_core and self.link is not None:
            self._collects = self.board  # what a failed writer left behind
        elif self.per_core and self.owned:
            self._companion_session({}).end(int(bool(failures.found(self.board))))
        self._collect()
        self.watches.clear()
        super().wrap_up()
