"""The thread that keeps a process's beats fresh, keeps the watchdog running, and answers it."""

import os
import subprocess
import threading
import time
from collections.abc import Callable

from lightning_wandb_xla import deadline
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.features.monitor import beats, watchdog
from lightning_wandb_xla.features.monitor.beats import Beat, BeatFile
from lightning_wandb_xla.features.monitor.stacks import Answerer
from lightning_wandb_xla.job import notes


class Server:
    """Calls ``look`` at each tick until ``stop``. That returns whether the watchdog is needed now."""

    def __init__(self, channel: Channel, look: Callable[[], bool]) -> None:
        self._folder, self._once, self._look = channel.folder, channel.once, look
        self._stopped = threading.Event()
        self._answerer: Answerer | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._thread = deadline.start(self._serve)

    def stop(self) -> None:
        self._stopped.set()
        deadline.wait(self._thread, watchdog.DEADLINE)

    def _serve(self) -> None:
        is_stopped = False
        while not is_stopped:
            with self._once.trying("watch for stalls"):
                if self._look():
                    self._serve_watchdog()
            is_stopped = self._stopped.wait(watchdog.TICK)
        if self._answerer is not None:
            self._answerer.close()
        if self._watchdog is not None:
            deadline.start(self._watchdog.wait)

    def _serve_watchdog(self) -> None:
        if self._answerer is None:  # the watchdog starts a tick later, so that the briefest stage has none
            self._answerer = Answerer(self._folder)
            return
        self._answerer.answer()
        if self._watchdog is not None and self._watchdog.poll():
            raise RuntimeError(f"the watchdog's process has exited with {self._watchdog.returncode}")
        self._watchdog = watchdog.start_unless_running(self._folder) or self._watchdog


class Startup:
    """Stands for the cores of the calling thread's stage, until one of this host's has begun."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self._path, self._timeout, self._is_over = channel.folder.path, timeout, False
        self._folder = channel.folder
        self._counts_seen: set[str] = set()
        self._beat = Beat(beats.STARTING, os.getpid(), threading.get_ident(), 0, 0, 0, time.monotonic())
        self._file = BeatFile(self._path, f"start{os.getpid()}")
        self._server = Server(channel, self._look)

    def _look(self) -> bool:
        # Each new count of ranks is progress, the first too. A host's ranks may take turns to repeat their own.
        count = self._folder.read(notes.ARRIVALS)
        if count is not None and count not in self._counts_seen:
            self._counts_seen.add(count)
            self._beat = self._beat._replace(moved_at=time.monotonic())
        self._is_over = self._is_over or bool(beats.of_cores(self._path))
        is_slow = not self._is_over and time.monotonic() > self._beat.moved_at + self._timeout / 2
        if is_slow:
            self._file.mend()
            self._file.write(self._beat)
        else:
            self._file.remove()
        return is_slow

    def stop(self) -> None:
        self._server.stop()
        self._file.remove()
