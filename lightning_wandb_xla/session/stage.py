"""What happens to the runs as a logger is constructed, and as a stage (``fit``, ``test``, a Fabric launch) passes."""

import contextlib
import gc
import os
import secrets
import threading
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from lightning_wandb_xla.client import annotate, arguments, opening, required, service
from lightning_wandb_xla.client import globals as wandb_globals
from lightning_wandb_xla.client.arguments import InitArguments
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.job import discovery, folder
from lightning_wandb_xla.job.discovery import LoggerId
from lightning_wandb_xla.job.run_info import RunInfo, RunMetadata
from lightning_wandb_xla.job.store import restart_count
from lightning_wandb_xla.rank import SINGLE_RANK, Rank, may_be_pod, may_have_peers, thread_key, thread_rank
from lightning_wandb_xla.session import current, failures, shutdown
from lightning_wandb_xla.session.lifecycle import Owner
from lightning_wandb_xla.session.options import LoggerOptions
from lightning_wandb_xla.session.plugins import Workers
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.role import Writer
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.stand_in import CallBuffer, StandIn
from lightning_wandb_xla.util import process

#: Beyond this many earlier runs, those whose logger is gone are finished. Each costs a thread and file descriptors.
MOST_IDLE = 10


class _Thread(threading.local):
    is_in_stage = False


_thread = _Thread()


def choose(session: Session, for_process: bool = True) -> None:
    with registry.lock:
        if session.is_active:
            registry.choose(session, for_process)
            current.follow()


def offer(session: Session) -> None:
    """Make a logger current that has been constructed or unpickled, unless that is in the middle of a stage."""
    if not _thread.is_in_stage:
        choose(session, for_process=not any(other.stages for other in registry.active))


def _supersede_others(kept: list[Session]) -> None:
    def is_idle(session: Session) -> bool:
        has_sibling = bool(session.place.running) and thread_rank() is not None
        return session not in kept and not session.stages and not has_sibling

    idle = list(filter(is_idle, registry.active))
    for session in idle:
        session.mark_superseded(session.is_used and session.lifecycle.owner is Owner.THIS_PROCESS)
    oldest = idle[: max(0, len(idle) - MOST_IDLE)]
    if any(session.holders for session in oldest):
        gc.collect()  # a Trainer that the script has dropped holds its logger in a cycle
    for session in oldest:
        if not session.holders and not registry.is_chosen(session):
            session.finish()


# The constructor


def start_session(
    init: InitArguments, options: LoggerOptions, eager: bool, run: Run | StandIn | None = None, log_in: bool = False
) -> Session:
    """Return a new logger's session. It is an existing one if the logger names a run that is open here.

    ``run`` is one that the script has given. With ``log_in``, a main process logs in now even if it creates no run.
    """
    required.check()
    logger_id, is_given = LoggerId.next(), run is not None
    if isinstance(run, StandIn):
        init, run = {"id": run.id}, None
    init = arguments.placed_in_sweep(init, getattr(wandb_globals.own_run(), "id", None))
    run = run or opening.users_run(init)
    session = _find_or_add(logger_id, init, options, run.id if run else arguments.named_id(init))
    if not _thread.is_in_stage:
        _supersede_others([session])
    if session.key == logger_id.key:
        _decide_who_writes(session, logger_id, eager)
        _open_early(session, logger_id, eager, run)
    if log_in and session.info is None and session.rank() is None:
        session.prepare_for_worker()
    if is_given:
        session.mark_used()
    offer(session)
    return session


def _find_or_add(logger_id: LoggerId, init: InitArguments, options: LoggerOptions, run_id: str | None) -> Session:
    def is_the_same(session: Session) -> bool:
        its_id = session.info.id if session.info else arguments.named_id(session.init)
        # A forked child has its parent's sessions, and may be a trial of its own.
        is_usable = session.place.logger_id or session.place.was_received or session.lifecycle.client
        return session.key == logger_id.key or bool(run_id and run_id == its_id and is_usable and session.is_active)

    with registry.lock:
        found = next(filter(is_the_same, registry.active), None)
        session = found or Session(logger_id.key, folder.path_for(logger_id.key))
        if not found or (session.key == logger_id.key and logger_id.is_first):  # a sibling may come before the writer
            session.lifecycle.plan(init)
            session.place.set_logger_id(logger_id)
            # The ranks share this name until a stage has them agree on one.
            session.job.mirror.begin_stage(
                f"logger-{logger_id.number}-{restart_count()}-{os.environ.get('WORLD_SIZE')}"
            )
        session.add_options(options)
        session.activate()
    return session


def _decide_who_writes(session: Session, logger_id: LoggerId, eager: bool) -> None:
    rank, place = session.rank(), session.place
    if logger_id.is_first:
        session.claim_run()
        place.set_writer(Writer.UNKNOWN if rank is None and may_have_peers() else Writer.THIS_PROCESS)
        return
    repeats_the_script = rank is None and not process.is_child() and session.job.folder.exists()
    if repeats_the_script or (rank is not None and rank.world_size not in (1, None)):
        place.set_writer(Writer.OTHER_PROCESS)
    elif rank is None:
        place.set_writer(Writer.UNKNOWN)
    if rank is not None and process.is_child():
        session.job.folder.create()
    if eager:
        session.expect_writer()


def _open_early(session: Session, logger_id: LoggerId, eager: bool, run: Run | None) -> None:
    rank = session.rank()
    is_only_main_process = rank is None and logger_id.is_first and not may_have_peers() and not process.is_child()
    try:
        if run is not None and (rank is None or rank.global_rank == 0):
            session.open(adopt=run)
        elif eager and (rank is not None or is_only_main_process):
            session.writer_client()
        elif eager and logger_id.is_first and may_be_pod():
            session.prepare_for_worker()
    except BaseException:
        session.detach()
        raise
    if session.lifecycle.client is not None and rank is None:
        session.mark_as_predating_workers()


# A stage


@contextlib.contextmanager
def _in_stage(sessions: list[Session]) -> Iterator[None]:
    """Make the first of them current from now on, or else until the stage around this one goes on."""
    token, was_in_stage = object(), _thread.is_in_stage
    outer = registry.current() if was_in_stage else None
    try:
        _thread.is_in_stage = True
        for session in sessions:
            session.stages.add(token)
            session.mark_superseded(False)
            session.activate()
        choose(sessions[0])
        yield
    finally:
        _thread.is_in_stage = was_in_stage
        for session in sessions:
            session.stages.discard(token)
            session.mark_used()
        if outer is not None:
            choose(outer)


@contextlib.contextmanager
def launch(sessions: list[Session], workers: Workers | None, trains: bool) -> Iterator[None]:
    """Wrap a stage in the process that starts it. Without ``workers``, that process is itself a rank."""
    error = None
    with _in_stage(sessions), contextlib.ExitStack() as stack:
        if trains:
            _supersede_others(sessions)
        for session in sessions:
            if session.is_active:
                _begin(session, workers, stack)
        if workers is Workers.XLA:
            stack.enter_context(shutdown.interrupt_stops_workers())
        try:
            yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            for session in sessions:
                if session.is_active:
                    with session.warnings.warn_on_error("record how the stage ended"):
                        _end(session, workers, error)


def _begin(session: Session, workers: Workers | None, stack: contextlib.ExitStack) -> None:
    if workers:
        session.place.set_strategy_rank(None)  # an earlier stage ran in this process
        session.activate(has_other_processes=True)
    if session.lifecycle.ends_here:
        session.job.clear_causes()
        service.forget_exit_code()  # Lightning calls sys.exit(1) on Ctrl-C, and the script has caught that
        session.show_failures(is_settled=False)
    session.plugins.start_launch(workers, stack)
    if session.lifecycle.client is not None:
        session.flush()
        session.publish()
    elif workers and session.info is None:
        run = opening.users_run(session.init)
        if run:
            session.open(adopt=run)
        else:
            session.prepare_for_worker()


def _end(session: Session, workers: Workers | None, error: BaseException | None) -> None:
    if workers:
        session.add_error(None, error)
        session.open_if_created()
        if session.lifecycle.client is None and may_have_peers():
            session.place.set_writer(Writer.OTHER_PROCESS)
            session.replace_buffer(CallBuffer())
    elif error is not None and not session.place.running and not session.job.outcome().has_ended_early:
        session.leave(error)  # it has failed before it became a rank
    if session.host_client is not None:
        session.show_failures(is_settled=True)


@contextlib.contextmanager
def as_rank(sessions: list[Session]) -> Iterator[None]:
    """Wrap one rank's part of a stage. It calls ``join`` once it knows which rank it is."""
    error = None
    with _in_stage(sessions):
        try:
            yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            if thread_rank() is None:  # a PJRT thread leaves later, after its launcher's last sync
                rank = sessions[0].rank()
                if process.is_child() and (rank or SINGLE_RANK).world_size != 1:
                    failures.announce(rank, error)
                for session in sessions:
                    if session.is_active:
                        session.leave(error)


# How the ranks agree on the runs


class _Announcement(NamedTuple):
    """What rank 0 tells the others of one logger as a stage begins."""

    #: Tells the logger from others of the same stage, in case the ranks do not have the same ones.
    checksum: int
    info: RunInfo | None
    metadata: RunMetadata | None
    folder: str
    node_rank: int
    #: A name for the stage, for keys in the process group's store.
    stage: str
    #: Why rank 0 could not open the run.
    error: str | None


def start_work(session: Session) -> None:
    """Begin to work as a rank, with no word to the other ranks."""
    for other in registry.active:
        is_other_threads = thread_rank() is None and registry.is_chosen(other)  # a trial with a loop of its own
        if other is not session and not other.stages and not is_other_threads:
            other.plugins.stop_rank(thread_key())
    if session.is_active:
        session.plugins.start_rank(session.rank() or SINGLE_RANK)


def start_thread() -> None:
    """Have a PJRT thread work with each logger that its process has received, before the script's function runs."""
    for session in registry.active:
        if session.place.was_received:
            session.writer_client(create=False)
            start_work(session)


def join(sessions: list[Session], rank: Rank) -> None:
    """Take the rank that a strategy gives. Rank 0 opens the runs, and every rank learns of them or of its error."""
    error = None
    for session in sessions:
        if thread_rank() is None:
            _take_strategy_rank(session, rank)
        try:
            session.writer_client()
        except Exception as caught:
            error = caught
        if session.lifecycle.is_over and not session.is_mocked and rank.global_rank == 0:
            message = "This logger's run has been finished, so it records nothing. Construct a new logger."
            session.warnings.warn_once("finished", message)
    are_known = thread_rank() and not rank.has_other_hosts and all(session.predates_workers for session in sessions)
    if rank.world_size != 1 and not are_known:  # even if a run has been finished, which the other ranks may not know
        _agree(sessions, rank, error)
    if error is not None:
        raise error
    for session in sessions:
        start_work(session)


def _take_strategy_rank(session: Session, rank: Rank) -> None:
    place = session.place
    if rank.world_size == 1 and place.writer is Writer.OTHER_PROCESS:  # a lone stage after a distributed one
        rank = rank._replace(global_rank=place.strategy_rank.global_rank if place.strategy_rank else 1)
    elif rank.world_size == 1 and place.logger_id is not None and not place.logger_id.is_first:
        session.become_own_job(LoggerId.of_own_job(place.logger_id.number))
    place.depart(*place.running - {rank})  # it may have logged under the rank that torch.distributed gave
    place.set_strategy_rank(rank)
    place.set_writer(Writer.OTHER_PROCESS if rank.global_rank else Writer.THIS_PROCESS)


def _checksum(session: Session) -> int:
    names = ("id", "name", "project", "entity", "group", "job_type", "dir")
    return zlib.crc32(ascii([session.init.get(name) for name in names]).encode())


def _announce(session: Session, rank: Rank, error: Exception | None) -> _Announcement:
    client = session.lifecycle.client
    has_host_runs = rank.has_other_hosts and (session.options.needs_each_rank or session.options.stall_timeout)
    if has_host_runs and client is not None and not client.info.group:  # theirs will be in that group
        client.try_call("set the run's group", lambda run: annotate.set_group(run, client.discovery, run.id))
    return _Announcement(
        _checksum(session),
        session.info,
        session.lifecycle.metadata(),
        str(session.job.folder.path),
        rank.node_rank,
        stage=secrets.token_hex(4),
        error=None if error is None else failures.summarize(error),
    )


def _agree(sessions: list[Session], rank: Rank, error: Exception | None) -> None:
    own = [_announce(session, rank, error) for session in sessions if rank.global_rank == 0]
    unclaimed = [_Announcement(*fields) for fields in discovery.broadcast(own, rank) or ()]
    for session in sessions[: len(unclaimed)]:
        checksum = _checksum(session)
        told = min(unclaimed, key=lambda one: one.checksum != checksum)
        unclaimed.remove(told)
        if told.error and error is None:
            raise RuntimeError(f"Rank 0 could not open the W&B run: {told.error}")
        session.job.mirror.begin_stage(told.stage)
        if told.info and rank.global_rank != 0:
            _follow_writer(session, rank, told, RunInfo(*told.info))


def _follow_writer(session: Session, rank: Rank, told: _Announcement, info: RunInfo) -> None:
    metadata = told.metadata and RunMetadata(*told.metadata)
    is_writers_host = told.node_rank == rank.node_rank
    is_first_of_other_host = rank.local_rank == 0 and not is_writers_host
    if session.lifecycle.client is None:
        session.lifecycle.learn(info, metadata)
        # Share one folder with the host's other ranks. Under torchrun or SLURM each had its own until now.
        path = told.folder
        if not is_writers_host:
            path = folder.path_for(f"{os.path.basename(path)}-host{rank.node_rank}")
        if session.place.logger_id is not None and str(session.job.folder.path) != path:
            session.leave(None)
            session.job.folder.move(path)
            session.job.folder.create(remove_at_exit=is_first_of_other_host)
            session.lifecycle.set_owner(Owner.THIS_PROCESS if is_first_of_other_host else Owner.OTHER_PROCESS)
            session.enter()
        if not is_writers_host:
            session.job.main_run.publish(info, metadata, is_on_this_host=False)
    if session.options.needs_each_rank and is_first_of_other_host and session.is_active:
        session.open_host_run(opening.host_run_arguments(info, rank.node_rank, session.init, "per_core"))
