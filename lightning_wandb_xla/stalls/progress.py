"""Follows one rank's training loop, and writes its heartbeat. It reads no tensor."""

import contextlib
import os
import threading
import time
from io import FileIO
from pathlib import Path

from lightning_wandb_xla import loop
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.stalls.heartbeat import LAYOUT, STARTING
from lightning_wandb_xla.util import xla


class HeartbeatWriter(loop.StepTimer):
    """The calling thread's heartbeat. Without a ``rank``, it stands for the ranks that the thread is about to start.

    It never raises: the folder has already warned if it cannot be written to.
    """

    follows_loop = True
    _compiled_at = _ticked_at = 0.0
    _is_compiling = False
    _file: FileIO

    def __init__(self, folder: Path, rank: Rank | None) -> None:
        self.rank = rank
        number, world_size, *_ = rank or (STARTING, 0)
        self._who = (number, os.getpid(), threading.get_ident(), world_size or 0)
        self._path = folder / f"heartbeat-{os.getpid()}-{id(self)}"
        self.on_progress()
        self.tick()

    def progress(self) -> tuple[int, int, float, bool]:
        return self.step, self.position, round(self.lead_time, 5), self._is_compiling

    def tick(self) -> None:
        """Note a compile that is in progress, and create the file, which may have gone with the temporary folder."""
        self._ticked_at, self._is_compiling = time.monotonic(), _unfinished_compiles() > self._compiles
        if self._is_compiling:
            self._compiled_at = self._ticked_at
        with contextlib.suppress(OSError):
            self._file = FileIO(self._path, "x")
        self._write()

    def close(self) -> None:
        loop.forget(self)
        with contextlib.suppress(OSError):
            self._path.unlink()
            self._file.close()

    def _write(self) -> None:
        data = LAYOUT.pack(*self._who, self.moved_at, *self.progress(), self._compiled_at, self._ticked_at)
        with contextlib.suppress(OSError, AttributeError, ValueError):  # it may not be open yet, or any more
            os.pwrite(self._file.fileno(), data, 0)

    def on_progress(self) -> None:
        """A batch counts too, so that a loop without an optimizer raises no alarm."""
        self.before_sync()
        self.moved_at = time.monotonic()
        self._write()

    on_evaluated_batch = on_progress

    def before_sync(self) -> None:
        self._compiles = _unfinished_compiles()


def _unfinished_compiles() -> int:
    if not xla.is_running():
        return 0
    from lightning_wandb_xla.xla import counters

    return counters.unfinished_compiles()
