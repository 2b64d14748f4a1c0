"""Finishes a run without ever blocking for good.

It waits for as long as uploads get through, so a large checkpoint is not cut short. It does not promise that the server
has everything: if it gives up, the run's folder does, and the message says how to send it.
"""

import math
import time
from concurrent.futures import Future
from pathlib import Path

from lightning_wandb_xla.client import run as wandb_run
from lightning_wandb_xla.client import service
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.log import warn
from lightning_wandb_xla.util.timeouts import timeouts

#: Runs that the service is still trying to upload. With any, wandb's own teardown can block for ever.
abandoned: list[Run] = []
threads.in_forked_child(abandoned.clear)


def finish(client: RunClient, exit_code: int, limit: float) -> None:
    """Finish the run, or give up on its upload. ``limit`` bounds the whole wait, progress or not."""
    if not client.is_live:
        if client.run is not None:
            wandb_run.forget(client.run)
        if client.is_dead and service.address() == client.info.service:
            service.discard()  # so that the next run starts a new one
        return
    _finish(client.run, exit_code, limit, client.is_unresponsive)
    # The next wandb.init would wait for such a service for ever. But it may recover, and other runs still need it.
    if client.is_unresponsive and not service.open_runs():
        drop_abandoned(exit_code)


def _finish(run: Run, exit_code: int, limit: float, is_unresponsive: bool = False) -> None:
    run_id, folder, patience = run.id, Path(run.dir).parent, timeouts.upload
    if is_unresponsive or wandb_run.server_of(run) in map(wandb_run.server_of, abandoned):
        patience = min(patience, timeouts.hopeless_upload)
    task = wandb_run.start_blocking(lambda: wandb_run.finish(run, exit_code))
    try:
        _wait(task, run, patience, limit)
    finally:
        if not task.done() or task.exception():
            abandoned.append(run)
            cause = "the W&B server or wandb's service did not take it in time"
            if task.done():
                cause = f"wandb could not finish it ({task.exception()!r})"
            warn(f"Run {run_id} is not fully uploaded: {cause}. To send the rest, run: wandb sync {folder}")
        wandb_run.forget(run)


def drop_abandoned(exit_code: int | None, limit: float = math.inf) -> None:
    """End the service if it is stuck on a run. First finish its other runs, as wandb would have."""
    if abandoned:
        for run in service.open_runs():
            _finish(run, exit_code or 0, limit)
        wandb_run.close_files(abandoned)
        service.discard()
        abandoned.clear()


def _wait(task: Future[None], run: Run, patience: float, limit: float) -> None:
    start = progress_at = alive_at = time.monotonic()
    progress = question = None
    while not threads.wait(task, 1):
        now = time.monotonic()
        if question and question.done() and not question.exception():  # no answer is no progress
            found, is_rate_limited = question.result()
            if found != progress:
                progress = found
                progress_at = alive_at = now
            elif is_rate_limited:
                alive_at = now
        if now > min(alive_at + patience, progress_at + max(patience, timeouts.rate_limit), start + limit):
            return
        if question is None or question.done():
            question = wandb_run.start_blocking(lambda: wandb_run.upload_progress(run))
