"""``stall_timeout``: writes this process's heartbeats, pushes its ranks' stacks, and keeps the watchdog running.

``health`` needs the heartbeats too, and turns it on without a timeout. There is then no watchdog.

Guaranteed: a stage is followed from its start to its end; no call waits for the device or for another rank. When the
last rank has stopped, no heartbeat or signal handler of ours is left.
"""

import contextlib
import fcntl
import functools
import json
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

from lightning_wandb_xla import loop
from lightning_wandb_xla.client import arguments, opening
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.rows import Row
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.session.plugins import Plugin, Workers
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.stalls import heartbeat, stacks, startup, watchdog
from lightning_wandb_xla.stalls.progress import HeartbeatWriter
from lightning_wandb_xla.util import frames, redact, threads
from lightning_wandb_xla.util.timeouts import timeouts


class Stalls(Plugin):
    _arrivals: list[str] | None = None
    _watchdog: subprocess.Popen[bytes] | None = None

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._job = session.job
        #: By thread. That of a stage's start is replaced once the thread is a rank.
        self._writers: dict[int, HeartbeatWriter] = {}
        self._lock = threads.new_lock()
        if session.options.stall_timeout:
            startup.patches.apply(self)

    def on_launch(self, workers: Workers | None) -> AbstractContextManager[None]:
        return contextlib.nullcontext() if self._writers else self.on_rank(None)  # the script may be a rank already

    @contextlib.contextmanager
    def on_rank(self, rank: Rank | None) -> Iterator[None]:
        folder, thread = self._job.folder.path, threading.get_ident()
        self._close(thread)
        writer = self._writers[thread] = HeartbeatWriter(folder, rank)
        if rank:
            loop.listen(writer)
        with contextlib.ExitStack() as stack:
            if self.session.options.stall_timeout and folder.exists():
                stack.enter_context(stacks.dumped_on_signal(folder))
            yield
        if self._writers.get(thread) is writer:
            self._close(thread)

    def _close(self, thread: int) -> None:
        with self._lock:
            writer = self._writers.pop(thread, None)
            if writer:
                writer.close()
                self._job.set_fact(writer.rank, heartbeat.PROGRESS, None)

    def on_row(self, row: Row, rank: Rank) -> None:
        writer = self._writers.get(threading.get_ident())
        if writer:
            writer.on_progress()

    def on_tick(self, client: RunClient | None) -> None:
        job, timeout = self._job, self.session.options.stall_timeout or math.inf
        job.set_fact(None, heartbeat.ARRIVALS, startup.count_arrivals(timeout))
        with self._lock:
            for thread, writer in self._writers.copy().items():
                has_paused = time.monotonic() > writer.moved_at + timeout / 2
                stack = frames.stack_of(frames.innermost_of(thread)) if has_paused else None
                job.set_fact(writer.rank, heartbeat.STACK, stack)
                writer.tick()
                if writer.rank is None:
                    self._follow_start(thread, writer)
                elif job.mirror.reaches(writer.rank) and not job.main_run.is_on_this_host():
                    job.set_fact(writer.rank, heartbeat.PROGRESS, writer.progress())
                if has_paused or (writer.rank and timeout < math.inf):
                    self._keep_watchdog_running(timeout)

    def _follow_start(self, thread: int, writer: HeartbeatWriter) -> None:
        """Each new count of arrivals is progress, until a rank of this host has begun."""
        before, self._arrivals = self._arrivals, heartbeat.arrivals(self._job)
        if before != self._arrivals:
            writer.on_progress()
        if any(beat.rank >= 0 for beat in heartbeat.read(self._job.folder.path)):
            self._close(thread)

    def _keep_watchdog_running(self, timeout: float) -> None:
        """Start the watchdog's process if this host has none. It holds a lock until it exits."""
        folder, init = self._job.folder.path, self.session.init
        if self._watchdog and self._watchdog.poll():
            raise RuntimeError(f"the watchdog's process has exited with {self._watchdog.returncode}")
        with contextlib.suppress(BlockingIOError, FileNotFoundError), (folder / "watchdog-lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._watchdog = subprocess.Popen(
                [sys.executable, "-m", watchdog.__name__],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "WANDB_SILENT": "true"},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[lock.fileno()],
                start_new_session=True,  # so that it does not get the job's Ctrl-C
            )
            shared = {name: init[name] for name in init.keys() & opening.SHARED_WITH_HOST_RUN}
            shared["settings"] = arguments.given_settings(init)
            # Through a pipe, since it has credentials. The thread then waits, or the process would be left as a zombie.
            plan = json.dumps([folder, timeout, shared, redact.known_secrets()], default=str)
            threads.start_task(functools.partial(self._watchdog.communicate, f"{plan}\n".encode()))

    def on_finish(self, client: RunClient | None) -> None:
        startup.patches.release(self)
        if client:
            threads.poll(lambda: not self._job.folder.read(watchdog.BUSY), timeouts.stall_report)
