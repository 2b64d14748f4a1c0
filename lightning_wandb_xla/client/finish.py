"""Finishes a run without ever blocking for good.

It waits for as long as uploads get through, so a large checkpoint is not cut short. It does not promise that the server
has everything: if it gives up, the run's folder does, and the message says how to send it.
"""

import os
import time
from concurrent.futures import Future
from pathlib import Path

from lightning_wandb_xla import deadline
from lightning_wandb_xla.notices import warn
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.upstream import wandb_run, wandb_service

#: How long to wait while nothing gets through. It is longer than wandb's own pause between two tries.
PATIENCE = 75.0
#: The same while the server is alive, and has told wandb to wait.
RATE_LIMIT_PATIENCE = 600.0
#: The same once a run of that server has been given up on, or the service has stopped answering.
_SHORT_PATIENCE = 5.0
_POLL = 1.0

#: Runs that the service is still trying to upload. With any, wandb's own exit handler would block.
_abandoned: list[wandb_run.Run] = []
os.register_at_fork(after_in_child=_abandoned.clear)


def finish(connection: Connection, exit_code: int, limit: float | None = None) -> None:
    """Finish the run, or give up on its upload. ``limit`` bounds the whole wait, progress or not."""
    run = connection.run
    if not connection.is_live:
        if run is not None:
            wandb_run.forget(run)
        if connection.is_dead and wandb_service.address() == connection.handle.service:
            wandb_service.discard()  # so that the next run starts a new one
        return
    _finish(run, exit_code, limit, connection.is_frozen)
    # The next wandb.init would wait for a frozen service for ever. But it may thaw, and other runs still need it.
    if connection.is_frozen and not wandb_service.open_runs():
        drop_abandoned(exit_code)


def _finish(run: wandb_run.Run, exit_code: int, limit: float | None, is_frozen: bool = False) -> None:
    run_id, folder, server = run.id, Path(run.dir).parent, wandb_run.server_of(run)
    task = deadline.start(lambda: wandb_run.finish(run, exit_code))
    try:
        is_hopeless = is_frozen or server in map(wandb_run.server_of, _abandoned)
        _wait(task, run, min(PATIENCE, _SHORT_PATIENCE) if is_hopeless else PATIENCE, limit or float("inf"))
    finally:
        if not task.done() or task.exception():
            _abandoned.append(run)
            cause = "the W&B server or wandb's service did not take it in time"
            cause = f"wandb could not finish it ({task.exception()!r})" if task.done() else cause
            warn(f"Run {run_id} is not fully uploaded: {cause}. To send the rest, run: wandb sync {folder}")
        wandb_run.forget(run)


def drop_abandoned(exit_code: int | None, limit: float | None = None) -> None:
    """End the service if it is stuck on a run. First finish its other runs, as wandb would have."""
    if _abandoned:
        for run in wandb_service.open_runs():
            _finish(run, exit_code or 0, limit)
        wandb_run.close_files(_abandoned)
        wandb_service.discard()
        _abandoned.clear()


def _wait(task: Future[None], run: wandb_run.Run, patience: float, limit: float) -> None:
    start = progress_at = alive_at = time.monotonic()
    progress, question = None, None
    while not deadline.wait(task, _POLL):
        now = time.monotonic()
        if question is not None and question.done() and not question.exception():  # no answer is no progress
            found, is_rate_limited = question.result()
            if found != progress:
                progress, progress_at, alive_at = found, now, now
            elif is_rate_limited:
                alive_at = now
        if now > min(alive_at + patience, progress_at + max(patience, RATE_LIMIT_PATIENCE), start + limit):
            return
        if question is None or question.done():
            question = deadline.start(lambda: wandb_run.upload_progress(run))
