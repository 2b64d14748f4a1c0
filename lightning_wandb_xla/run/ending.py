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

#: How long to wait while nothing gets through.
PATIENCE = 60.0
_POLL = 1.0

#: Runs that the service is still trying to upload. With any, wandb's own exit handler would block.
_abandoned: list[wandb_run.Run] = []
os.register_at_fork(after_in_child=_abandoned.clear)


def finish(connection: Connection, exit_code: int, limit: float | None = None) -> None:
    """``limit`` bounds the whole wait, progress or not."""
    run, handle = connection.run, connection.handle
    if not connection.is_live:
        if run is not None:
            wandb_run.forget(run)
        if connection.is_dead and wandb_service.address() == handle.service:
            wandb_service.discard()  # so that the next run starts a new one
        return
    task = deadline.start(lambda: wandb_run.finish(run, exit_code))
    try:
        patience = min(PATIENCE, 5) if _abandoned or connection.is_frozen else PATIENCE
        _wait(task, run, patience, limit or float("inf"))
    finally:
        if not task.done() or task.exception():
            _abandoned.append(run)
            cause = "the W&B server or wandb's service did not take it in time"
            cause = f"wandb could not finish it ({task.exception()!r})" if task.done() else cause
            folder = Path(handle.dir).parent
            warn(f"Run {handle.id} is not fully uploaded: {cause}. To send the rest, run: wandb sync {folder}")
        wandb_run.forget(run)
    if connection.is_frozen:  # the next wandb.init would wait for it for ever
        drop_abandoned()


def drop_abandoned() -> None:
    """End the service if it is stuck on a run, once that run's file is whole."""
    if _abandoned:
        wandb_run.close_files(_abandoned)
        wandb_service.discard()
        _abandoned.clear()


def _wait(task: Future[None], run: wandb_run.Run, patience: float, limit: float) -> None:
    start = changed = time.monotonic()
    progress, question = None, None
    while not deadline.wait(task, _POLL) and time.monotonic() < min(changed + patience, start + limit):
        if question is None or question.done():  # no answer is no progress
            if question is not None and not question.exception() and question.result() != progress:
                progress, changed = question.result(), time.monotonic()
            question = deadline.start(lambda: wandb_run.upload_progress(run))
