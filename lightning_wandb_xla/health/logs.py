"""Keeps what each core prints, first in the shared folder and from there in the run's files."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.features.following import CoreFeature
from lightning_wandb_xla.job import credentials, failures, notes
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.upstream import patches, wandb_run
from lightning_wandb_xla.upstream.patching import Override

#: A log that grows past this many bytes is cut to its last half.
LIMIT = 1 << 20
_CUT = b"[earlier output was cut]\n"
#: The seconds between two uploads.
PERIOD = 30.0


class CoreLog:
    """Appends what one core prints to its file. It never raises, since the user's ``print`` would."""

    def __init__(self, folder: Path, ordinal: int) -> None:
        self._path, self._lock = folder / f"{notes.CORE_LOG.of(ordinal)}.log", threading.RLock()
        self.write("")

    def write(self, text: str) -> None:
        with self._lock, contextlib.suppress(OSError), self._path.open("a+b") as file:
            file.write(credentials.hide_in_output(text).encode(errors="backslashreplace"))
            if file.tell() > LIMIT:
                file.seek(-LIMIT // 2, os.SEEK_END)
                tail = file.read()
                file.truncate(0)
                file.write(_CUT + (tail.partition(b"\n")[2] or tail))


class KeepLogs(CoreFeature[CoreLog]):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._folder = channel.folder
        self._saved_at, self._failures_at_save = time.monotonic(), 0
        self._tee: Tee | None = None

    def start(self, core: Core) -> CoreLog:
        self._tee = self._tee or Tee(self._log_of_caller)
        return CoreLog(self._folder.path, core.ordinal)

    def stop(self, kept: CoreLog, error: BaseException | None) -> None:
        if error is not None and failures.is_failure(error):
            kept.write(failures.traceback_of(error))  # Python prints it only as the process exits
        if not self.by_core and self._tee is not None:
            self._tee.stop()
            self._tee = None

    def _log_of_caller(self) -> CoreLog | None:
        """Return None for what belongs to another logger, such as that of a trial on another thread."""
        owner = self.channel.owner
        is_ours = owner.is_current() or (owner.uses and self.mine() is not None)
        return self.by_core.get(cores.thread_ordinal()) if is_ours else None

    def on_tick(self) -> None:
        if time.monotonic() > self._saved_at + PERIOD or len(failures.found(self._folder)) > self._failures_at_save:
            self.after_last_flush()

    def after_last_flush(self) -> None:
        self._saved_at, self._failures_at_save = time.monotonic(), len(failures.found(self._folder))
        connection = self.channel.connection
        if connection is not None and (found := changed(self._folder.path, connection.handle.dir)):
            self.channel.call("save the cores' logs", functools.partial(save, found))


class Tee:
    """Gives what the process prints to ``log_of_caller()``, if that finds one."""

    def __init__(self, log_of_caller: Callable[[], CoreLog | None]) -> None:
        self._log_of_caller, self._pid = log_of_caller, os.getpid()
        self._overrides: dict[int, Override] = {}
        self._lock, self._writers = threading.RLock(), set[int]()
        self._follow_streams()

    def _follow_streams(self) -> None:
        """Tap the current streams. Rich's progress bar swaps in its own, and then writes to the old ones."""
        for stream in (sys.stdout, sys.stderr):
            # There may be no stream, or one that cannot be changed.
            with self._lock, contextlib.suppress(AttributeError, TypeError):
                if id(stream) not in self._overrides and os.getpid() == self._pid:
                    write = functools.partial(self._write, stream.write)
                    self._overrides[id(stream)] = patches.CONSOLE.on(stream, write)

    def _write(self, original: Callable[[str], int], text: str) -> int:
        if os.getpid() != self._pid or threading.get_ident() in self._writers:
            return original(text)
        self._writers.add(threading.get_ident())  # a stream may pass the text on to another that we follow
        try:
            written = original(text)
            self._follow_streams()
            # A progress bar draws itself again after a carriage return, and would fill the log.
            if isinstance(text, str) and text[:1] != "\r" and (log := self._log_of_caller()) is not None:
                log.write(text)
            return written
        finally:
            self._writers.discard(threading.get_ident())

    def stop(self) -> None:
        with self._lock:
            self._pid = -1
            while self._overrides:
                self._overrides.popitem()[1].undo()


def changed(folder: Path, run_folder: str) -> list[Path]:
    """Return the logs that have changed since the run got them."""

    def is_newer(log: Path) -> bool:
        copy = Path(run_folder, "logs", log.name)
        return not copy.exists() or _stamp(copy) != _stamp(log)

    return [log for log in folder.glob(f"{notes.CORE_LOG.each}*.log") if is_newer(log)]


def _stamp(file: Path) -> tuple[int, int]:
    """Return the file's time and its size, since two writes may fall in one tick of the file system's clock."""
    status = file.stat()
    return status.st_mtime_ns, status.st_size


def save(logs: list[Path], run: wandb_run.Run) -> None:
    """Copy the logs into the run.

    Both a launcher and its writer may be doing this, and the writer may end at any point. So a copy gets its log's
    time, which marks it as saved, only once wandb has been told of it.
    """
    (target := Path(run.dir, "logs")).mkdir(exist_ok=True)
    for log in logs:
        draft, then = target.parent.parent / f".{log.name}.{os.getpid()}.{threading.get_ident()}", log.stat()
        draft.write_bytes(log.read_bytes())
        os.utime(draft, (0, 0))
        with draft.open("rb") as copy:  # by its descriptor, since the other process may replace it
            run.save(str(draft.replace(target / log.name)), base_path=run.dir, policy="now")
            os.utime(copy.fileno(), ns=(then.st_atime_ns, then.st_mtime_ns))
