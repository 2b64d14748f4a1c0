"""Finishes a run without ever blocking for good.

It waits for as long as uploads get through, so a large checkpoint is not cut short. It does not promise that the server
has everything: if it gives up, the run's folder does, and the message says how to send it.
"""

import contextlib
import threading
import time
from pathlib import Path

from lightning_wandb_xla.notices import warn
from lightning_wandb_xla.run.link import Link
from lightning_wandb_xla.upstream import background
from lightning_wandb_xla.upstream import wandb as upstream

#: How long to wait while nothing gets through.
PATIENCE = 60.0
_POLL = 1.0

#: Runs that the service is still trying to upload. With any, wandb's own exit handler would block.
abandoned: list[upstream.Run] = []


def finish(link: Link, exit_code: int | None, limit: float | None = None) -> None:
    """``limit`` bounds the whole wait, progress or not."""
    if link.run is None:
        return
    if link.dead:
        upstream.forget(link.run, str(link.handle.service))
        return
    errors: list[Exception] = []

    def work() -> None:
        try:
            upstream.finish(link.run, exit_code)
        except Exception as error:
            errors.append(error)

    done = background.start(work)
    try:
        _wait(done, link, min(PATIENCE, 5) if abandoned else PATIENCE, limit or float("inf"))
    finally:
        if stuck := not done.is_set():
            abandoned.append(link.run)
        if stuck or errors:
            cause = f"wandb could not finish it ({errors[0]!r})" if errors else "the W&B server did not take it in time"
            folder = Path(link.handle.dir).parent
            warn(f"Run {link.handle.id} is not fully uploaded: {cause}. To send the rest, run: wandb sync {folder}")


def drop_abandoned() -> None:
    """End the service if it is stuck on a run, once that run's file is whole."""
    if abandoned:
        upstream.close_files(abandoned)
        upstream.discard_service()
        abandoned.clear()


def _wait(done: threading.Event, link: Link, patience: float, limit: float) -> None:
    start = changed = time.monotonic()
    progress = None
    done.wait(_POLL)
    while not done.is_set() and time.monotonic() < min(changed + patience, start + limit):
        with contextlib.suppress(Exception):  # no answer is no progress
            if (latest := upstream.upload_progress(link.run, _POLL)) != progress:
                progress, changed = latest, time.monotonic()
        done.wait(_POLL)
