"""One logger's run, as one process sees it. Every copy of the logger in a process shares it.

Guaranteed: a run is created or attached once a process, under a lock, and only for the writer; it is ended once, and
only by its ender; copying calls nothing in wandb. Not guaranteed: any order between rows from different threads of the
writer.
"""

import operator
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import construction, credentials, failures, folder, signals
from lightning_wandb_xla.job.construction import Construction
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.job.sharing import Directory
from lightning_wandb_xla.metrics import backlog
from lightning_wandb_xla.metrics.watch_list import WatchList
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import ALONE, Core
from lightning_wandb_xla.run import buffer, changes, ending, labels, opening
from lightning_wandb_xla.run.buffer import Buffer, Call
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.rows import STEP, Row, RowKind
from lightning_wandb_xla.run.stand_in import StandIn
from lightning_wandb_xla.session import state as states
from lightning_wandb_xla.session.callers import Callers
from lightning_wandb_xla.session.companion import Companion
from lightning_wandb_xla.session.parts import Parts
from lightning_wandb_xla.session.plan import Features, Plan
from lightning_wandb_xla.session.role import Role, role_of
from lightning_wandb_xla.session.state import Ender, Event, Phase, State, Writer
from lightning_wandb_xla.upstream import lightning, wandb_config, wandb_run, wandb_service

#: The longest that one thread waits for another to end the run.
_END_DEADLINE = 120.0


class Session:
    """``changed(session)`` hears of each change of state, and of each core that joins."""

    def __init__(self, key: str, path: str, plan: Plan, changed: Callable[["Session"], None]) -> None:
        self.key, self.plan, self._changed = key, plan, changed
        self.state = State()
        self.buffer = Buffer()
        self.watches = WatchList(self)
        self.watch, self.unwatch = self.watches.watch, self.watches.unwatch
        #: The loggers through which the script can still reach the run.
        self.loggers: weakref.WeakSet[Any] = weakref.WeakSet()
        #: What a test's replacement for ``wandb.init`` gave in place of a run.
        self.mock: Any = None
        #: Whether the stock logger would have created its run by now.
        self.is_used = False
        self._inherited: list[Parts] = []
        self._begin_in_process(path, None)

    def _begin_in_process(self, path: str, inherited_run: Any) -> None:
        self.folder, self.once = SharedFolder(path), Once()
        self.directory = Directory(self.folder, run=inherited_run)
        self.stand_in = StandIn(self)
        self.callers = Callers(self.folder)
        self.core = self.callers.core
        #: How many stages are in progress.
        self.stages = 0
        self.postponed_exit_code: int | None = None
        self._lock, self._state_lock, self._end_lock = threading.RLock(), threading.RLock(), threading.RLock()
        self._is_opening = False
        self._new_parts()

    def _new_parts(self) -> None:
        self.parts = Parts(self.folder, self.once, lambda: self.plan.features.defer)
        self.recorder = self.parts.recorder
        self._companion: Companion | None = None

    def apply(self, event: Event, handle: Handle | None = None) -> None:
        self._advance(event, handle)
        if event in (Event.CLAIMED, Event.ADOPTED, Event.SPLIT_OFF):
            self.folder.create(remove_at_exit=True)
        self._changed(self)

    def _advance(self, event: Event, handle: Handle | None = None) -> None:
        """It tells no one, since a logger that is only unpickled or asked for its version must have no effect."""
        with self._state_lock:
            self.state = states.after(self.state, event, handle)

    def __deepcopy__(self, memo: object) -> "Session":
        return self

    # How it comes to be in this process

    def constructed(self, found: Construction, plan: Plan) -> None:
        self.plan = plan
        self.callers.constructed(found)
        self.directory.number_it(found.number)

    def shared(self, features: Features) -> None:
        """A later logger has named this run."""
        self.plan = self.plan._replace(features=features)
        if features.per_core and self.connection is not None:
            self.parts.collect_from(self.folder)

    def received(self, plan: Plan, kept: Buffer, handle: Handle | None, details: Details | None, *news: Event) -> None:
        """From another process's pickle."""
        self.plan, self.buffer = plan, kept
        self.callers.constructed(None)
        self.directory.learn(details)
        for event in (Event.WRITES, *([Event.LEARNED] if handle else []), *news):
            self._advance(event, handle if event is Event.LEARNED else None)

    def forked(self) -> None:
        self._inherited.append(self.parts)  # never collected: its sockets are the parent's too
        self.parts.forget_steps()
        details, connection = self.directory, self.connection
        self._begin_in_process(str(self.folder.path), connection and connection.run)
        if connection is None:
            self.directory.inherit(details)
        self._advance(Event.FORKED)

    def split_off(self) -> None:
        """The job that this process seemed part of must not take its exit for a core's death."""
        self.callers.depart(*self.callers.joined)
        found = construction.of_its_own(self.callers.construction.number if self.callers.construction else 0)
        self.callers.constructed(found)
        self.key = found.key
        self.folder.move(folder.path_for(found.key))
        self.directory.withdraw()
        self.apply(Event.SPLIT_OFF)

    def drop_buffer(self) -> None:
        self.buffer = Buffer()

    def use(self) -> None:
        self.is_used = True

    def count_stage(self, change: int) -> None:
        with self._end_lock:  # so that the run is not being set aside as a stage begins
            self.stages = max(0, self.stages + change)
            self.is_used |= change < 0

    def role(self) -> Role:
        """A core that asks for the first time joins the run."""
        caller = self.callers.facts(self.state, self.connection is not None)
        if self.callers.join(caller):
            self._changed(self)
        return role_of(caller)

    # What is known of the run

    @property
    def connection(self) -> Connection | None:
        return None if self.state.phase is not Phase.OPEN else self.parts.connection

    def holds(self, run: Any) -> bool:
        return self.parts.connection is not None and self.parts.connection.run is run

    def handle(self, wait: bool = True) -> Handle | None:
        if self.state.handle is None and not self.state.is_over and (found := self.directory.handle(wait)):
            self._advance(Event.LEARNED, self.state.handle or found)
        return self.state.handle

    def details(self) -> Details | None:
        connection = self.connection
        return Details.of(connection.run) if connection and connection.run else self.directory.details()

    def planned(self) -> dict[str, Any]:
        return {**self.plan.init, "config": {**self.plan.init.get("config", {}), **self.buffer.config}}

    def publish(self) -> None:
        if (connection := self.connection) is not None and (details := self.details()) is not None:
            self.directory.publish(connection.handle, details)

    # Opening

    def writer(self, create: bool = True) -> Connection | None:
        """The open run if the caller is its writer, else None. ``create=False`` attaches at most."""
        return self._as_writer(create) if self.role() is Role.WRITER else None

    def _as_writer(self, create: bool) -> Connection | None:
        if (connection := self.connection) is not None and not self._is_opening:
            return connection
        return self.open() if create or (self.handle(wait=False) and self.state.phase is Phase.OPEN) else None

    def run(self, create: bool = False) -> Any:
        connection = self.writer(create)
        return None if connection is None or connection.is_dead else connection.run

    def experiment(self, create: bool = True) -> Any:
        """A helper process, or a run that was set aside, gets the stand-in, which opens the run only to write."""
        self.is_used |= create and self.role() is not Role.STAND_IN
        is_helper = self.connection is None and self.handle(wait=False) and not self.state.ends_here and not self.core()
        return (not is_helper and self.state.phase is not Phase.SET_ASIDE and self.run(create)) or self.stand_in

    def prepare(self) -> None:
        self.plan = self.plan.prepared(self.once)
        self._changed(self)

    def reopen(self) -> None:
        with self._lock:
            if self.state.phase is Phase.SET_ASIDE and (handle := self.state.handle):
                self.plan = self.plan.continuing(handle.id, self.directory.details())
                labels.forget(self.folder)
                self.directory.withdraw()
                self.apply(Event.REOPENED)

    def open(self, adopt: Any = None) -> Connection | None:
        with self._lock:
            self.reopen()
            if self.connection is None and not self._is_opening and not self.state.is_over:
                self._is_opening = True  # wandb reads wandb.run as it starts
                try:
                    self._changed(self)
                    is_new = self._connect(adopt)
                finally:
                    self._is_opening = False
                kept, self.buffer = self.buffer, Buffer()
                if is_new and self.connection is not None:
                    self._replay(kept, self.connection)
                self._changed(self)
            return None if self._is_opening else self.connection

    def _connect(self, adopt: Any) -> bool:
        """Returns whether the run is new to the job."""
        known, fault, event = self.handle(wait=False), None, Event.OPENED
        if known and self.folder.has("finished"):
            self.apply(Event.GAVE_UP)
            return False
        if known:
            is_in_its_job = self.callers.construction is not None or folder.launcher_is_alive(self.key)
            run, fault = (
                (None, None) if self.folder.has("dead") else self.plan.attach(known, self.details(), is_in_its_job)
            )
        elif run := adopt or opening.users_run(self.plan.init):
            event = Event.ADOPTED
            self.buffer = Buffer(self.planned()["config"], self.buffer.calls, self.buffer.dropped)
        else:
            run = self.plan.create(self.core())
            # A service ends with the process that started it. So does a run whose launcher has gone.
            if not self.state.ends_here and (wandb_service.is_ours() or not folder.launcher_is_alive(self.key)):
                self.apply(Event.CLAIMED)
        if not known and not wandb_run.is_real(run):
            self.mock = run
            self.apply(Event.GAVE_UP)
            return False
        handle = known or Handle.of(run)
        connection = Connection(run, handle, self.folder, self.parts.losses, fault)
        methods = self.log, self.watch, self.unwatch, self._finish_run
        connection.intercept(methods, self.recorder.after_rows, self.recorder.wait_for_rows)
        if run is not None:
            wandb_config.make_picklable(run.config, handle.id, credentials.hide_in)
        if event is Event.ADOPTED:
            connection.leave_console_alone()
        self.parts.connect(connection)
        if self.plan.features.per_core:
            self.parts.collect_from(self.folder)
        self.apply(event, handle)
        if self.state.writer is Writer.UNKNOWN:
            self.apply(Event.WRITES)
        return not known

    def _replay(self, kept: Buffer, connection: Connection) -> None:
        for call in kept.all_calls():
            with self.once.trying(f"apply the call of {call[0]} that came before the run existed"):
                if call[0] == "log":
                    self.recorder.record(Row(*call[1]), ALONE, connection)
                else:
                    buffer.perform(connection.run, call)
        self.parts.losses.add(f"more than {buffer.LIMIT} calls came before the run existed", kept.dropped)
        with self.once.trying("tell the other ranks of the run"):
            self.publish()

    def open_if_created(self) -> Connection | None:
        """For the launcher of a run that a worker may have created."""
        is_open = self.state.phase in (Phase.NOT_CREATED, Phase.OPEN) and not self.folder.has("finished")
        return self.open() if is_open and self.folder.has("run") else self.connection

    def open_companion(self, host: int) -> None:
        """On the first core of a host that is not the writer's."""
        self._companion = self._companion or Companion(self.folder, self.once)
        if (main := self.handle(wait=False)) is not None:
            self._companion.open(main, host, self.plan.init, self.plan.service)

    # Writes

    def change(self, changed: dict[str, Any], source: str) -> None:
        """Follow new arguments for ``wandb.init``, as far as that is still possible."""
        if (handle := self.handle(wait=False)) is None:
            self.plan = self.plan.changed(changed)
            self._changed(self)
        elif run := self.run():
            changed = {name: value for name, value in changed.items() if value is not None}
            changes.apply(run, changed)
            if late := changes.too_late(changed, self.plan.init, handle):
                self.once(
                    (source, *late),
                    f"The logger had already created its run, so {source} cannot change its {', '.join(late)}. Give"
                    " that to the logger's constructor, or pass eager=False to have the run created on first use.",
                )

    def _role_for_writing(self) -> Role:
        """If another thread is setting the run aside, wait for that: this write will open it again."""
        is_ending = self.state.phase is Phase.ENDING and not deadline.in_background()
        if is_ending and self._end_lock.acquire(timeout=_END_DEADLINE):
            self._end_lock.release()
        return self.role()

    def write(self, call: Call) -> Any:
        role = self._role_for_writing()
        if role is Role.WRITER and (connection := self._as_writer(create=True)) is not None:
            return buffer.perform(connection.run, call) if connection.run and not connection.is_dead else None
        self._decline(role, call)
        return None

    def _decline(self, role: Role, call: Call) -> None:
        if role is Role.BUFFER:
            self.buffer.add(call)
            if self.buffer.is_full:
                self._stop_waiting()
        elif role is Role.TOO_LATE and self.mock is None and not (self.core() or ALONE).ordinal:
            self.once("finished", "This logger's run has been finished, so what is logged now is not recorded.")

    def _stop_waiting(self) -> None:
        """No strategy has come, so Lightning's rank stands."""
        if self.state.writer is Writer.UNKNOWN and self.state.ends_here and lightning.process_rank() == 0:
            self.apply(Event.WRITES)
            self.writer()

    def log(self, data: Mapping[str, Any], step: Any = None, commit: bool | None = None) -> None:
        """What ``run.log`` becomes."""
        self.record(_row(data, step, commit))

    def record(self, row: Row, own: dict[str, Any] | None = None, alone: bool = False) -> None:
        """We may change the row's ``data``. ``own`` holds the calling core's values, for ``per_core``.

        ``alone``: the caller may be the only core that makes this call.
        """
        role, core = self._role_for_writing(), self.core()
        self.is_used |= role is not Role.STAND_IN
        sink = self._as_writer(create=True) if role is Role.WRITER else None
        if sink is None:
            self._decline(role, ("log", ({"_timestamp": time.time(), **row.data}, row.step, row.commit), {}))
            # A core goes on holding what the others hold, even if the run is finished: they may not know.
            if core is None or alone or cores.is_helper_process():
                return
        core = core or ALONE
        if self.plan.features.monitors:
            self._add_health(row, core, sink)
        if alone and sink is not None:
            self.recorder.record(row, core, sink, on_every_core=False)
        elif own is None or self.state.is_over:
            self.recorder.record(row, core, sink)
        else:
            self.recorder.record(row, core, sink, (self.parts.source(core.ordinal), own))

    def _add_health(self, row: Row, core: Core, sink: Connection | None) -> None:
        """To the user's own row, since a row of ours would change the number of each later one."""
        self.parts.monitor.move()
        if sink is not None:
            row.data.update(
                {key: value for key, value in self.parts.monitor.health_values().items() if key not in row.data}
            )
        elif self._companion and core.local == 0 and (values := self.parts.monitor.health_values()):
            step = {STEP: row.data[STEP]} if type(row.data.get(STEP)) is int else {}
            self._companion.add(Row({**values, **step}, kind=RowKind.SEPARATE))

    def log_alone(self, data: Mapping[str, Any], step: Any, commit: bool | None) -> None:
        self.record(_row(data, step, commit), alone=True)

    def read_media(self, key: str, value: Any) -> Any:
        """The value with its XLA tensors on the host, or None if the caller has no use for it. Every core calls it."""
        is_wanted = self.role() is not Role.STAND_IN
        value = self.recorder.read_now(key, value, self.core() or ALONE, is_wanted)
        return value if is_wanted else None

    # Endings

    def leave(self, error: BaseException | None) -> None:
        """The calling core, or the launcher, is done for now. Raises only if its last graph fails on the device."""
        core, has_failed = self.core(), failures.is_failure(error)
        ordinal = core and core.ordinal
        self.parts.exchange_labels()
        try:
            # A forked helper's failure is not the job's.
            if error is not None and has_failed and (core or self.state.ends_here) and not cores.is_helper_process():
                with self.once.trying("report the failure"):
                    failures.post(self.folder, ordinal, error)
            self.parts.release(core or ALONE, has_failed)
        except RuntimeError as device_error:
            if not has_failed:
                failures.post(self.folder, ordinal, device_error)
                raise
        finally:
            self.parts.monitor.stop(error)
            with self.once.trying("hand over the last rows"):
                self._hand_over(core or ALONE, has_failed)
            if ordinal is not None:
                self.callers.depart(ordinal)

    def _hand_over(self, core: Core, has_failed: bool) -> None:
        if core.ordinal == 0 and self.connection is not None:
            self.watches.warn_if_unused()
            self.parts.upload_checkpoints(final=False)
        self.parts.flush()
        collector = self._companion.parts if self._companion and core.local == 0 else self.parts
        if core.ordinal == 0 or collector is not self.parts:
            collector.collect_the_rest(core.ordinal, wait=not has_failed)
        if not self.state.ends_here:
            self.parts.report_losses()

    def finish(self, exit_code: int | None = None) -> None:
        """End the run if that is the caller's to do; otherwise hand over the caller's rows."""
        if self.state.phase is Phase.FINISHED or cores.is_helper_process():
            return
        if backlog.of_this_core().has_pending() and (self.core() or ALONE).world != 1:
            self.postponed_exit_code = exit_code  # perhaps no other core has called this, and would not join a sync
            return self.parts.flush()
        with signals.protected():
            if exit_code and self.state.phase is Phase.SET_ASIDE:
                self.open()  # to give it that code
            self.leave(None)
            core = cores.thread_core()
            if self.state.ends_here and (core is None or core.ordinal == 0):
                self.end(exit_code)
            elif self.callers.construction is not None and core is None and self.connection is None:
                self.let_go()  # another rank's logger has ended

    def _finish_run(self, exit_code: int | None = None) -> None:
        """What ``run.finish`` becomes. For an adopted run this is the user's own call."""
        if self.state.ender is Ender.USER:
            self.apply(Event.CLAIMED)
        self.finish(exit_code)

    def let_go(self) -> None:
        """In a process that does not end the run."""
        self.apply(Event.GAVE_UP)
        self.parts.stop()

    def end(self, exit_code: int | None, limit: float | None = None, for_now: bool = False) -> None:
        """A second caller waits for the first, since the process may be about to exit."""
        if not self._end_lock.acquire(timeout=_END_DEADLINE):
            return
        try:
            with signals.protected():
                is_idle = self.state.phase is Phase.OPEN and not self.stages
                if is_idle if for_now else not self.state.is_over:
                    self._end(exit_code, limit, for_now)
        finally:
            self._end_lock.release()

    def _end(self, exit_code: int | None, limit: float | None, for_now: bool) -> None:
        with self.once.trying("open the run to end it"):
            if self.buffer:
                self._stop_waiting()
            self.open_if_created()
        with self._lock:  # another thread may be opening it
            parts, connection = self.parts, self.connection
            self.apply(Event.END_BEGAN)
        try:
            if exit_code == 0:
                failures.clear(self.folder)
            code = states.exit_code(exit_code, bool(failures.found(self.folder)))
            with self.once.trying("make the run's last updates"):
                if connection is not None and not code:
                    parts.pending_keys.check(all_have_left=True)
                parts.close()
            self.folder.post("finished")
            if connection is not None:
                self.directory.learn(Details.of(connection.run) if connection.run else None)
                self._disconnect(connection, code, limit, for_now)
            elif self.plan.features.has_companions:
                with self.once.trying("end this host's own run"):
                    (self._companion or Companion(self.folder, self.once)).end(self.plan.init, code, limit)
        finally:
            self._new_parts()
            self.apply(Event.SET_ASIDE if for_now else Event.ENDED)

    def _disconnect(self, connection: Connection, code: int, limit: float | None, for_now: bool) -> None:
        connection.capture_console(False)
        if self.state.ender is Ender.USER:
            return connection.give_back()
        ending.finish(connection, code, limit)
        if connection.run is not None and for_now:
            wandb_run.redirect_writes(connection.run, self.stand_in.config, self.stand_in.kept_summary)


def _row(data: Mapping[str, Any], step: Any, commit: bool | None) -> Row:
    if not isinstance(data, Mapping):
        raise TypeError("wandb.log must be passed a dictionary")
    return Row(dict(data), None if step is None else operator.index(step), commit)
