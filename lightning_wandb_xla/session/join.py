"""How a rank begins its work, and how the ranks of a stage agree on their runs."""

import os
import secrets
from typing import NamedTuple

from lightning_wandb_xla.client import annotate, opening
from lightning_wandb_xla.job import discovery, folder
from lightning_wandb_xla.job.discovery import LoggerId
from lightning_wandb_xla.job.run_info import RunInfo, RunMetadata
from lightning_wandb_xla.rank import Rank, thread_key, thread_rank
from lightning_wandb_xla.session import failures
from lightning_wandb_xla.session.lifecycle import Owner
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.role import Writer
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.util import nested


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
        session.plugins.start_rank(session.rank_or_single())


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
        if session.lifecycle.is_over and not session.is_mocked and rank.is_global_zero:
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
    elif rank.world_size == 1 and place.logger_id and not place.logger_id.is_first:
        session.become_own_job(LoggerId.of_own_job(place.logger_id.number))
    place.depart(*place.running - {rank})  # it may have logged under the rank that torch.distributed gave
    place.set_strategy_rank(rank)
    place.set_writer(Writer.OTHER_PROCESS if rank.global_rank else Writer.THIS_PROCESS)


def _checksum(session: Session) -> int:
    names = ("id", "name", "project", "entity", "group", "job_type", "dir")
    return nested.checksum([session.init.get(name) for name in names])


def _announce(session: Session, rank: Rank, error: Exception | None) -> _Announcement:
    client = session.lifecycle.client
    has_host_runs = rank.has_other_hosts and (session.options.needs_each_rank or session.options.stall_timeout)
    if has_host_runs and client and not client.info.group:  # theirs will be in that group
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
    own = [_announce(session, rank, error) for session in sessions if rank.is_global_zero]
    unclaimed = [_Announcement(*fields) for fields in discovery.broadcast(own, rank) or ()]
    for session in sessions[: len(unclaimed)]:
        checksum = _checksum(session)
        told = min(unclaimed, key=lambda one: one.checksum != checksum)
        unclaimed.remove(told)
        if told.error and error is None:
            raise RuntimeError(f"Rank 0 could not open the W&B run: {told.error}")
        session.job.mirror.begin_stage(told.stage)
        session.job.mirror.forget_causes()  # a rank may have told of the last stage's after they were cleared
        if told.info and not rank.is_global_zero:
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
        if session.place.logger_id and str(session.job.folder.path) != path:
            session.leave(None)
            session.job.folder.move(path)
            session.job.folder.create(remove_at_exit=is_first_of_other_host)
            session.lifecycle.set_owner(Owner.THIS_PROCESS if is_first_of_other_host else Owner.OTHER_PROCESS)
            session.enter()
        if not is_writers_host:
            session.job.main_run.publish(info, metadata, is_on_this_host=False)
    if session.options.needs_each_rank and is_first_of_other_host and session.is_active:
        session.open_host_run(opening.host_run_arguments(info, rank.node_rank, session.init, "per_core"))
