"""Gives a logger its session as it is constructed, and creates the run at once where that is safe."""

import os

from lightning_wandb_xla.client import arguments, opening, service
from lightning_wandb_xla.client import globals as wandb_globals
from lightning_wandb_xla.client.arguments import InitArguments
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.job import folder
from lightning_wandb_xla.job.discovery import LoggerId
from lightning_wandb_xla.job.store import restart_count
from lightning_wandb_xla.rank import may_be_pod, may_have_peers
from lightning_wandb_xla.session import failures, stage
from lightning_wandb_xla.session.options import LoggerOptions
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.role import Writer
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.stand_in import StandIn
from lightning_wandb_xla.util import process
from lightning_wandb_xla.util.log import say


def start_session(
    init: InitArguments,
    options: LoggerOptions,
    eager: bool,
    run: Run | StandIn | None = None,
    log_in: bool = False,
    may_retry: bool = False,
) -> Session:
    """Return a new logger's session. It is an existing one if the logger names a run that is open here.

    ``run`` is one that the script has given. With ``log_in``, a main process logs in now even if it creates no run.
    With ``may_retry``, the logger has its own way to create the run, so it is no error if ours fails.
    """
    service.require_names("every job")
    if "WANDB_SWEEP_ID" in os.environ:
        service.require_names("a sweep")
    logger_id, is_given = LoggerId.next(), run is not None
    if isinstance(run, StandIn):
        init, run = {"id": run.id}, None
    init = arguments.placed_in_sweep(init, getattr(wandb_globals.own_run(), "id", None))
    run = run or opening.users_run(init)
    session = _find_or_add(logger_id, init, options, run.id if run else arguments.named_id(init))
    if not stage.this_thread.is_in_stage:
        stage.supersede_others([session])
    if session.key == logger_id.key:
        _decide_who_writes(session, logger_id, eager)
        try:
            _open_early(session, logger_id, eager, run)
        except BaseException as error:
            if not may_retry or not isinstance(error, Exception):
                session.detach()
                raise
            say(f"wandb.init failed ({failures.summarize(error)}), so the logger's own `experiment` will try it.")
    if log_in and session.info is None and session.rank() is None:
        session.prepare_for_worker()
    if is_given:
        session.mark_used()
    stage.offer(session)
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
    if repeats_the_script or (rank and rank.world_size not in (1, None)):
        place.set_writer(Writer.OTHER_PROCESS)
    elif rank is None:
        place.set_writer(Writer.UNKNOWN)
    if rank and process.is_child():
        session.job.folder.create()
    if eager:
        session.expect_writer()


def _open_early(session: Session, logger_id: LoggerId, eager: bool, run: Run | None) -> None:
    rank = session.rank()
    is_only_main_process = rank is None and logger_id.is_first and not may_have_peers() and not process.is_child()
    if run is not None and (rank is None or rank.is_global_zero):
        session.open(adopt=run)
    elif eager and (rank or is_only_main_process):
        session.writer_client()
    elif eager and logger_id.is_first and may_be_pod():
        session.prepare_for_worker()
    if session.lifecycle.client and rank is None:
        session.mark_as_predating_workers()
