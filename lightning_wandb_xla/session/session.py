"""One logger's run in this process: opens it, routes rows and calls to it, and ends it."""

import math
import time
import weakref
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

from lightning_wandb_xla.client import arguments, opening, service
from lightning_wandb_xla.client import globals as wandb_globals
from lightning_wandb_xla.client.arguments import InitArguments
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.rows import STEP_KEY, Row
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.client.sender import LostRows, Sender
from lightning_wandb_xla.job import discovery, folder
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.job.run_info import RunInfo, RunMetadata
from lightning_wandb_xla.rank import (
    SINGLE_RANK,
    Rank,
    has_nonzero_rank_variable,
    has_world_size_variable,
    in_process_group,
    is_helper_process,
    may_be_pod,
    thread_key,
    thread_rank,
)
from lightning_wandb_xla.session import current, exits, failures, plugins, shutdown, stand_in
from lightning_wandb_xla.session.lifecycle import Lifecycle, Owner, Phase
from lightning_wandb_xla.session.options import LoggerOptions
from lightning_wandb_xla.session.plugins import P, Plugins
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.role import Place, Role, Writer, lightning_says_rank_zero
from lightning_wandb_xla.session.stand_in import CallBuffer, RunCall, StandIn
from lightning_wandb_xla.session.values import Recorder
from lightning_wandb_xla.util import process, threads, xla
from lightning_wandb_xla.util.log import WarningCache
from lightning_wandb_xla.util.timeouts import timeouts
from lightning_wandb_xla.util.torch import not_compiled

if TYPE_CHECKING:
    from lightning_wandb_xla.watch.plugin import Watches


class Session:
    """Every copy of the logger in a process shares it. It has no effect on the process until ``activate``."""

    def __init__(self, key: str, path: str) -> None:
        #: Names the logger in all of a job's processes.
        self.key = key
        self.options = LoggerOptions()
        self.buffer = CallBuffer()
        #: Whether the stock logger would have created its run by now.
        self.is_used = False
        #: A later logger has taken over, and this one has not been used since. How the script ends is not its concern.
        self.is_superseded = False
        #: Whether the run existed before any worker did, so that every rank knows it without being told.
        self.predates_workers = False
        self.has_watches = False
        #: The loggers and trackers that have this session, by their ids.
        self._holders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._was_held = False
        self._installed = ExitStack()
        self._begin_in_process(path, None)
        registry.known.add(self)

    def _begin_in_process(self, path: str, parents_plugins: Plugins | None) -> None:
        self.warnings, self.lost_rows = WarningCache(), LostRows()
        self.job, self.sender = Job(path, self.warnings), Sender(self.lost_rows)
        self.lifecycle = Lifecycle(self.job.main_run, self.sender)
        self._host_run = Lifecycle(self.job.host_run, self.sender)
        self.place, self.stand_in = Place(self.lifecycle, self.job), StandIn(self)
        self.plugins, self._recorder = Plugins(self, parents_plugins), Recorder(self)
        self._failure_report = failures.FailureReport(self.job)
        #: A token for each stage in progress.
        self.stages: set[object] = set()
        #: What ``finish`` was given, by a rank that could not end the run yet.
        self.postponed_exit_code: int | None = None
        self._has_other_processes = self._expects_writer = self._has_waited = False

    def begin_in_forked_child(self) -> None:
        parents = self.lifecycle
        threads.never_freed.append(dict(vars(self)))
        self._begin_in_process(str(self.job.folder.path), self.plugins)
        self.lifecycle.inherit(parents)
        if self.lifecycle.is_over:
            registry.remove(self)

    def __deepcopy__(self, memo: object) -> "Session":
        return self

    # Questions. None of them changes anything.

    @property
    def init(self) -> InitArguments:
        return self.lifecycle.init

    @property
    def info(self) -> RunInfo | None:
        return self.lifecycle.info

    @property
    def host_client(self) -> RunClient | None:
        """The run that this process has open: the main run or, on another host than the writer's, that host's own."""
        return self.lifecycle.client or self._host_run.client

    @property
    def is_mocked(self) -> bool:
        return self.lifecycle.mock is not None

    @property
    def is_active(self) -> bool:
        """Whether this process works with the logger, and its run has not ended."""
        return self in registry.active and not self.lifecycle.is_over

    @property
    def needs_ticks(self) -> bool:
        return self._has_other_processes or self.plugins.tick

    @property
    def is_logger_gone(self) -> bool:
        """Whether the script has dropped every logger that had this session. The first may still be in its making."""
        return self._was_held and not self._holders

    def rank(self) -> Rank | None:
        return self.place.rank()

    def rank_or_single(self) -> Rank:
        """Return the caller's rank. One that has none counts as the only one."""
        return self.rank() or SINGLE_RANK

    def is_only_rank(self) -> bool:
        return self.rank_or_single().world_size == 1

    def role(self) -> Role:
        return self.place.known_role() or self.place.find_role()[0]

    def writes_for_host(self, rank: Rank) -> bool:
        """Whether this rank writes to ``host_client``. Its sibling thread shares the session, and does not."""
        if self._host_run.client:
            return rank.local_rank == 0
        return self.lifecycle.client is not None and rank.is_global_zero

    def is_plain_child(self) -> bool:
        """Whether this is a child process with no rank, which attaches only in order to write."""
        return not self.lifecycle.ends_here and self.lifecycle.client is None and self.rank() is None

    def planned_config(self) -> dict[str, object]:
        return {**self.init.get("config", {}), **self.buffer.config}

    # What the process has installed for the run

    def activate(self, has_other_processes: bool = False) -> None:
        """Have the process follow this run, in the way that its state needs now. ``deactivate`` undoes all of it."""
        with registry.lock:
            if self.lifecycle.is_over:
                return
            if self not in registry.active:
                registry.add(self)
                self._installed.callback(arguments.withdraw_secrets, self.key)
                for patches in (current.patches, exits.patches, wandb_globals.patches):
                    self._installed.enter_context(patches.applied())
            has_other_processes |= process.is_child() or has_world_size_variable()
            if has_other_processes and not self._has_other_processes:
                self._has_other_processes = True
                self._installed.enter_context(exits.group_patches.applied())
            arguments.offer_secrets(self.key, self.init)
            exits.arm()
            current.follow()
            registry.start_housekeeper()
        self.plugins.turn_on(self.options)

    def _deactivate(self) -> None:
        self.sender.close()
        with registry.lock:
            registry.remove(self)
            current.follow()
            self._installed.close()
            if not registry.active:
                shutdown.uninstall()

    def add_holder(self, holder: object) -> None:
        self._holders[id(holder)] = holder
        self._was_held = True

    def add_options(self, options: LoggerOptions) -> None:
        """Add what a logger asks for. A second logger on the same run turns nothing off."""
        self.options = self.options.plus(options)
        if self.is_active:
            self.plugins.turn_on(self.options)

    def plugin(self, kind: type[P]) -> P:
        return self.plugins.get(kind)

    def watches(self) -> "Watches":
        self.has_watches = True
        return self.plugin(plugins.load("watch.plugin:Watches"))

    @property
    def recorder(self) -> Recorder:
        if type(self._recorder) is Recorder and xla.is_running():
            kind = plugins.load("xla.recorder:DeferringRecorder")
            with registry.lock:  # two PJRT threads come here together
                if type(self._recorder) is Recorder:
                    self._recorder = kind(self)
        return self._recorder

    def mark_used(self) -> None:
        self.is_used, self.is_superseded = True, False

    def mark_superseded(self, is_superseded: bool) -> None:
        self.is_superseded = is_superseded

    def mark_as_predating_workers(self) -> None:
        self.predates_workers = True

    def replace_buffer(self, buffer: CallBuffer) -> None:
        self.buffer = buffer

    def claim_run(self) -> None:
        """Make it this process's job to end the run, and to remove the shared folder."""
        self.lifecycle.set_owner(Owner.THIS_PROCESS)
        self.job.folder.create(remove_at_exit=True)

    def become_own_job(self, logger_id: discovery.LoggerId) -> None:
        """Leave the job that this process seemed part of, which must not take its exit for a rank's death."""
        self.place.depart(*self.place.running)
        self.place.set_logger_id(logger_id)
        self.key, self._expects_writer = logger_id.key, False
        self.job.folder.move(folder.path_for(self.key))
        self.lifecycle.learn(None, None)
        self.claim_run()

    # Finding and opening the run

    def expect_writer(self) -> None:
        """Have ``wait_for_info`` wait for rank 0, if what that publishes will reach the calling rank."""
        rank = self.rank()
        if rank and not rank.is_global_zero and rank.world_size not in (1, None):
            self._expects_writer |= not rank.has_other_hosts if thread_rank() else in_process_group()

    def wait_for_info(self) -> RunInfo | None:
        """Return ``info``. The first time, wait for a run that the writer is creating just now."""

        def look() -> RunInfo | None:
            rank, logger_id = self.rank(), self.place.logger_id
            if self.info is None and rank and logger_id and in_process_group():
                found = discovery.take_from_store(f"logger-{logger_id.number}", rank, 0)
                if found:
                    self.lifecycle.learn(RunInfo(*found[0]), RunMetadata(*found[1]))
            return self.info

        if self._expects_writer and not self._has_waited and not self.lifecycle.is_over:
            threads.poll(look, timeouts.find_run)
            self._has_waited = True
        return self.info

    def publish(self) -> None:
        """Tell the job's other processes of the run, if this one has it open."""
        with self.warnings.warn_on_error("tell the other ranks of the run"):
            self.lifecycle.publish()
            logger_id = self.place.logger_id
            if self.lifecycle.client and logger_id and in_process_group():  # under torchrun they share no folder yet
                discovery.put_in_store(f"logger-{logger_id.number}", [self.info, self.lifecycle.metadata()])

    def enter(self) -> Role:
        """Return the role of a caller that is about to use the run."""
        role = self.place.known_role()
        if role is None:
            role, has_arrived = self.place.enter()
            if has_arrived:
                if thread_rank():
                    plugins.load("xla.threads:bind")()
                self.activate(has_other_processes=not self.is_only_rank())
        return role

    def writer_client(self, create: bool = True) -> RunClient | None:
        """Return the open run if the caller is its writer. Without ``create``, attach at most."""
        role = self.place.known_role() or self.enter()
        if role is not Role.WRITER:
            return None
        if self.lifecycle.client is None and (create or self.info):
            self.open()
        return self.lifecycle.client

    def live_run(self, create: bool = False) -> Run | None:
        """Return wandb's run if the caller is its writer and the service is alive."""
        client = self.writer_client(create)
        return None if client is None or client.is_dead else client.run

    def open(self, adopt: Run | None = None) -> None:
        """Open the run in this process, whoever the caller is, and make the calls that have waited for it."""
        lifecycle = self.lifecycle
        with self._holding_lock() as is_held:
            if not is_held:
                message = "Another thread is still opening the run, so what is logged now is not recorded."
                self.warnings.warn_once("opening", message)
            if not is_held or lifecycle.phase is not Phase.NEW:
                return
            self.activate()
            has_main_process = folder.main_process_is_alive(self.key)
            can_strand = has_main_process or self.place.logger_id is not None
            is_new = lifecycle.open(self.options.axis, adopt, self._intercept, can_strand)
            if lifecycle.is_over:
                return self.detach()
            if lifecycle.client is None:
                return
            # A service ends with the process that has started it. So does a run whose main process has gone.
            if is_new and not lifecycle.ends_here and (service.is_ours() or not has_main_process):
                self.claim_run()
            if self.place.writer is Writer.UNKNOWN:
                self.place.set_writer(Writer.THIS_PROCESS)
            config = self.planned_config() if lifecycle.owner is Owner.USER else self.buffer.config
            waiting, self.buffer = self.buffer, CallBuffer()
            if is_new:
                self.job.folder.create(remove_at_exit=lifecycle.ends_here)
                self._replay(lifecycle.client, config, waiting)
                self.publish()
            self.activate()

    def _holding_lock(self) -> AbstractContextManager[bool]:
        """Wait for another thread that is opening or finishing the run. It yields False if that takes too long."""
        return threads.holding(self.lifecycle.lock, timeouts.open_or_finish)

    def _intercept(self, client: RunClient) -> None:
        def wait_for_rows() -> None:
            self.recorder.flush(of_every_rank=False)
            self.sender.flush()

        client.intercept(self.stand_in, lambda work: self.recorder.after_rows(work), wait_for_rows)

    def _replay(self, client: RunClient, config: dict[str, object], waiting: CallBuffer) -> None:
        calls = [RunCall("config", (config,))] * bool(config) + [RunCall(*call) for call in waiting.calls]
        for call in calls:
            with self.warnings.warn_on_error(f"apply the call of {call.name} that came before the run existed"):
                if call.name == "log":
                    self.recorder.record(Row(*call.args), client)
                else:
                    call.make(client.run)
        self.lost_rows.add(f"more than {stand_in.LIMIT} calls came before the run existed", waiting.dropped)

    def open_if_created(self) -> None:
        """Attach a main process to the run that one of its workers has created: the main run, or this host's own."""
        if self.lifecycle.client is None and self.job.main_run.is_on_this_host():
            self.open()
        elif self._host_run.info:
            self.open_host_run(None)

    def open_host_run(self, init: InitArguments | None) -> None:
        """Open the run in which a host that is not the writer's keeps its own values. ``init`` is to create it."""
        with self.warnings.warn_on_error("open this host's own run"), self._host_run.lock:
            self._host_run.plan(init or self.init, self.lifecycle.service)
            if self._host_run.open(True, None, lambda client: None, can_strand=True):
                self._host_run.publish()
            exits.arm()

    def prepare_for_worker(self) -> None:
        """Log in and start wandb's service, in a main process that leaves the run's creation to the writer."""
        init = self.init
        if may_be_pod():  # only the writer's host needs the key, and a host that raised would strand the others
            with self.warnings.warn_on_error("log in to W&B on this host"):
                init = opening.log_in(init)
        elif not has_nonzero_rank_variable():
            init = opening.log_in(init)
        self.lifecycle.plan(init, None if arguments.mode(init) == "disabled" else service.start())
        self.activate()

    def _assume_single_process(self) -> None:
        """No strategy has given a rank. If Lightning says rank 0, create the run here."""
        is_undecided = self.place.writer is Writer.UNKNOWN and not self.job.has_other_hosts()
        if is_undecided and self.lifecycle.ends_here and lightning_says_rank_zero():
            self.place.set_writer(Writer.THIS_PROCESS)
            self.writer_client()

    # Logging. Every rank makes these calls.

    def experiment(self, create: bool = True) -> Run | StandIn:
        """Return the run to its writer, and a stand-in to any other caller."""
        if create and self.enter() is not Role.STAND_IN:
            self.is_used = True
        if self.is_plain_child() and self.info:
            return self.stand_in
        run = self.live_run(create)
        if self.lifecycle.mock:
            return self.lifecycle.mock()
        return run or self.stand_in

    def ignores_rows(self) -> bool:
        """Whether the caller has nothing at all to do with a row."""
        return self.place.known_role() is Role.STAND_IN and not self.plugins.see_rows and not xla.is_running()

    @not_compiled
    def log(self, row: Row, on_every_rank: bool = True) -> None:
        """Record a row. We may change its ``data``. Without ``on_every_rank``, the caller may log it alone."""
        client = self.writer_client()
        if client:
            self.is_used, self.is_superseded = True, False
            if STEP_KEY not in row.data and self.stages and not client.info.tensorboard:
                plugins.load("numbers.steps:add_step")(row.data)
        elif self.lifecycle.mock:
            return self.experiment().log(row.data)
        else:
            self._decline(RunCall("log", ({"_timestamp": time.time(), **row.data}, row.step, row.commit)))
            # A rank goes on holding what the others hold, even if the run is finished: they may not know.
            if self.rank() is None or not on_every_rank or is_helper_process():
                return
        if self.plugins.see_rows and not self.lifecycle.is_over:
            rank = self.rank_or_single()
            self.plugins.each(lambda plugin: plugin.on_row(row, rank))
        self.recorder.record(row, client, on_every_rank)
        if row.record_next:
            row.record_next()

    def read_media(self, key: str, value: object) -> object:
        """Return the value with its XLA tensors on the host, or None if the caller has no use for it."""
        is_wanted = self.enter() is not Role.STAND_IN
        value = self.recorder.read_media(key, value, is_wanted)
        return value if is_wanted else None

    def call(self, call: RunCall) -> object:
        """Make any other call of the run's, and return its result."""
        client = self.writer_client()
        if client is None:
            self._decline(call)
            if call.name == "use_artifact" and not self.lifecycle.is_over:
                from lightning_wandb_xla.session import artifacts

                return artifacts.look_up(self, *call.args, **call.kwargs)
        elif client.run is not None and not client.is_dead:
            return call.make(client.run)
        return None

    def _decline(self, call: RunCall) -> None:
        role = self.role()
        if role is Role.BUFFER:
            self.mark_used()
            self.buffer.add(call)
            if len(self.buffer.calls) >= stand_in.LIMIT:
                self._assume_single_process()
        elif role is Role.TOO_LATE and self.rank_or_single().is_global_zero:
            message = "This logger's run has been finished, so what is logged now is not recorded."
            self.warnings.warn_once("finished", message)

    def update_init(self, changed: InitArguments, source: str) -> None:
        """Follow new arguments for ``wandb.init``. A warning names ``source`` for those that come too late."""
        info = self.info
        if info is None:
            self.lifecycle.plan(self.init | changed)
            return self.activate()
        run = self.live_run()
        known = {**self.init, "mode": arguments.mode(self.init), "id": info.id, "project": info.project}
        known["entity"], late = info.entity, []
        for name, value in sorted(changed.items()):
            if run is None or value is None or name in ("reinit", "allow_val_change"):
                continue
            if name in stand_in.LABELS:
                setattr(run, name, value)
            elif name == "config":
                run.config.update(value, allow_val_change=True)
            elif value != known.get(name):
                late.append(name)
        if late:
            self.warnings.warn_once(
                (source, *late),
                f"The logger had already created its run, so {source} cannot change its {', '.join(late)}. Give that to"
                " the logger's constructor, or pass eager=False to have the run created on first use.",
            )

    def flush(self, of_every_rank: bool = False) -> None:
        """Return once wandb's service has every row that is ready, or at a deadline. Any thread may call it."""
        client = self.host_client
        self.recorder.flush(of_every_rank)
        # The writer's sibling must not hurry our own rows: the row that they wait for may be on its way.
        if client and thread_key() == 0:
            client.send_waiting_rows()
        if not self.sender.flush():
            self.warnings.warn_once("stuck", "wandb or the device has stopped answering, so the last rows may be lost.")
        if client:
            client.acknowledge()

    def tick(self) -> None:
        """Do the periodic work, unless the run is being opened or ended."""
        with threads.holding(self.lifecycle.lock, 0) as is_held, self.warnings.warn_on_error("follow the other ranks"):
            if not is_held or not self.is_active or self.is_superseded:
                return
            if self.place.was_received and self.is_logger_gone and self.job.main_run.read("finished"):
                self.detach()  # a pool's worker outlives the runs that it is given
            else:
                self.plugins.each(lambda plugin: plugin.on_tick(self.host_client))
                if self.place.running or self.lifecycle.client:  # any other rank may outlive rank 0's store
                    self.job.sync(self.rank(), blocking=False)
                self._failure_report.show(self.host_client)

    def show_failures(self, is_settled: bool | None = None) -> None:
        with self._holding_lock() as is_held:
            if is_held and self.is_active:
                self.open_if_created()
                self._failure_report.show(self.host_client, is_settled)

    # The end

    def add_error(self, rank: Rank | None, error: BaseException | None) -> None:
        if failures.is_failure(error):
            with self.warnings.warn_on_error("report the failure"):
                shutdown.wait_until_handled()  # it may only be the echo of a preemption
                self.job.add_cause(rank, failures.cause_of(rank, error))

    def leave(self, error: BaseException | None) -> None:
        """Note the caller's failure, if any, and hand over its rows. Raise only an error of its last graph."""
        rank = self.rank()
        try:
            # A forked helper's failure is not the job's.
            if (rank or self.lifecycle.ends_here) and not is_helper_process():
                self.add_error(rank, error)
            self.recorder.drain(failures.is_failure(error))
        except RuntimeError as device_error:
            self.add_error(rank, device_error)
            raise
        finally:
            with self.warnings.warn_on_error("hand over the last rows"):
                self.plugins.stop_rank(thread_key())
                self.flush()
                if not self.lifecycle.ends_here:
                    self.report_lost_rows(is_last=False)
            if rank in self.place.running:
                self.place.depart(rank)
                if self.job.own_status(rank).facts:
                    self.job.sync(rank, blocking=True)

    def report_lost_rows(self, is_last: bool) -> None:
        """Say how many rows are lost. Those on their way count if the sender is stuck, or the process is ending."""
        waiting = self.sender.waiting_rows if is_last or self.sender.is_stuck else 0
        lost = self.lost_rows.report(waiting, self.recorder.held_rows() if is_last else 0)
        if lost != self.job.own_status(None).lost_rows:
            self.job.update(None, lost_rows=lost)

    def finish(self, exit_code: int | None = None) -> None:
        """End the run if that is the caller's to do, and else hand over its rows."""
        if self.lifecycle.mock and self.is_used:
            return self.lifecycle.mock().finish(exit_code)
        if self.lifecycle.phase is Phase.CLOSED or is_helper_process():
            return
        if self.recorder.has_pending() and not self.is_only_rank():
            # Perhaps no other rank has called this, and so would not help to compute those rows.
            self.postponed_exit_code = exit_code
            return self.flush()
        with shutdown.uninterrupted():
            self.leave(None)
            if self.lifecycle.ends_here and thread_key() == 0:
                self.end_run(exit_code)
            elif self.place.logger_id and thread_rank() is None and self.lifecycle.client is None:
                self.detach()

    def detach(self) -> None:
        """Stop logging here. Another process will end the run, if there is one."""
        with self._holding_lock():
            self.lifecycle.give_up()
            self.plugins.finish(None)
            if self.lifecycle.client:
                self.lifecycle.client.capture_console(False)
            self._deactivate()

    def end_run(self, exit_code: int | None, limit: float = math.inf) -> None:
        """End the run for good. A second caller waits for the first, since the process may be about to exit."""
        with self._holding_lock() as is_held:
            if not is_held or self.lifecycle.is_over:
                return
            with self.warnings.warn_on_error("open the run to end it"):
                if self.buffer.config or self.buffer.calls:
                    self._assume_single_process()
                self.open_if_created()
            self.lifecycle.begin_closing()
            try:
                current.follow()
                if self.lifecycle.client:
                    self.job.sync(self.rank(), blocking=True)
                if exit_code == 0:
                    self.job.clear_causes()
                exit_code = failures.exit_code(self.job, exit_code)
                with self.warnings.warn_on_error("make the run's last updates"):
                    self._make_last_updates()
                self._host_run.close(exit_code, limit)
                self.lifecycle.close(exit_code, limit)
            finally:
                self.lifecycle.give_up()
                self._deactivate()

    def _make_last_updates(self) -> None:
        client = self.host_client
        self._failure_report.show(client, is_settled=True)
        self.flush(of_every_rank=True)
        self.plugins.finish(client)
        self.flush()
        self._failure_report.show(client)
        self.sender.close()
        self.report_lost_rows(is_last=True)
        lost = sum(status.lost_rows for status in self.job.local_statuses())
        if client and lost:
            client.try_call("count the lost rows", lambda run: run.summary.update({"lost_rows": lost}))
