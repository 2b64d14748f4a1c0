"""One logger's ``stall_timeout`` and ``health``, for the cores of this process.

Guaranteed: a core is followed from ``start`` to ``stop``; no call waits for the device or for another core; a fault in
here costs one warning. When the last core has stopped, no thread, file or signal handler of ours is left.
"""

import functools
import math
import subprocess
import threading
from concurrent.futures import Future
from typing import NamedTuple

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import failures
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.metrics import steps
from lightning_wandb_xla.monitor import watchdog
from lightning_wandb_xla.monitor.health import Health
from lightning_wandb_xla.monitor.logs import CoreLog, Tee
from lightning_wandb_xla.monitor.pulse import Pulse
from lightning_wandb_xla.monitor.stacks import Answerer
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.upstream import xla_counters


def check(stall_timeout: object, health: object) -> None:
    is_number = isinstance(stall_timeout, int | float) and not isinstance(stall_timeout, bool)
    if stall_timeout is not None and not (is_number and 0 < stall_timeout < math.inf):  # type: ignore[operator]
        raise ValueError(
            f"stall_timeout is a number of seconds above 0, and cannot be {stall_timeout!r}. Give one such as 600, or"
            " None to turn it off."
        )
    if not isinstance(health, bool):
        raise ValueError(f"health cannot be {health!r}. Give True or False.")


class _Followed(NamedTuple):
    pulse: Pulse
    health: Health | None
    log: CoreLog | None


class Monitor:
    def __init__(self, folder: SharedFolder, once: Once) -> None:
        self._folder, self._once = folder, once
        self._cores: dict[int, _Followed] = {}
        self._lock = threading.RLock()
        self._tee: Tee | None = None
        self._stopped = threading.Event()
        self._server: Future[None] | None = None
        self._compiles_begun = 0

    def start(self, core: Core, has_watchdog: bool, has_health: bool) -> None:
        """In the core's own thread."""
        with self._lock, self._once.trying("follow this core for stall_timeout or health"):
            if cores.thread_ordinal() in self._cores:
                return
            health = Health(self._folder.path, self._warn) if has_health else None
            log = CoreLog(self._folder.path, core.ordinal) if has_health else None
            self._cores[cores.thread_ordinal()] = _Followed(Pulse(self._folder.path, core, self._on_step), health, log)
            if has_health and self._tee is None:
                self._tee = Tee(lambda: (followed := self._cores.get(cores.thread_ordinal())) and followed.log)
            if self._server is None:
                self._stopped, answerer = threading.Event(), Answerer(self._folder) if has_watchdog else None
                self._compiles_begun = xla_counters.unfinished_compiles()
                self._server = deadline.start(functools.partial(self._serve, self._stopped, answerer))

    def stop(self, error: BaseException | None = None) -> None:
        """For the calling core."""
        self._stop([cores.thread_ordinal()], error)

    def stop_all(self) -> None:
        self._stop(list(self._cores), None)

    def _stop(self, keys: list[int], error: BaseException | None) -> None:
        with self._lock:
            for pulse, _, log in [self._cores.pop(key) for key in keys if key in self._cores]:
                pulse.stop()
                if log is not None and error is not None and failures.is_failure(error):
                    log.write(failures.traceback_of(error))  # Python prints it only as the process exits
            if not self._cores and self._server is not None:
                self._stopped.set()
                deadline.wait(self._server, watchdog.DEADLINE)
                self._server = None
                if self._tee is not None:
                    self._tee.stop()
                    self._tee = None

    def forget(self) -> None:
        """In a forked child, which must leave its parent's files alone."""
        for followed in self._cores.values():
            steps.forget(followed.pulse)
        self._cores = {}

    def follows_this_thread(self) -> bool:
        return self._mine() is not None

    def _mine(self) -> _Followed | None:
        followed = self._cores.get(cores.thread_ordinal()) if self._cores else None
        return followed if followed is not None and followed.pulse.thread == threading.get_ident() else None

    # From the training loop

    def move(self) -> None:
        if followed := self._mine():
            followed.pulse.move()

    def resume(self, step: int) -> None:
        if followed := self._mine():
            followed.pulse.resume(step)
            if followed.health is not None:
                followed.health.resume()

    def _on_step(self, step: int, seconds: float | None, waited: float | None) -> None:
        if (followed := self._mine()) and followed.health is not None:
            with self._once.trying("measure a step for health"):
                followed.health.on_step(step, seconds, waited)

    def health_values(self) -> dict[str, float]:
        if (followed := self._mine()) and followed.health is not None:
            with self._once.trying("log the health values"):
                return followed.health.values()
        return {}

    def _warn(self, cause: str, message: str) -> None:
        """Once a host, and not once a process."""
        if self._folder.claim(f"warned-{cause}"):
            self._once(cause, message)

    # In the background

    def _serve(self, stopped: threading.Event, answerer: Answerer | None) -> None:
        process: subprocess.Popen[bytes] | None = None
        while not stopped.wait(watchdog.TICK):
            with self._once.trying("watch for stalls"):
                for followed in list(self._cores.values()):
                    followed.pulse.mend()
                if answerer is not None:
                    answerer.answer(is_compiling=xla_counters.unfinished_compiles() > self._compiles_begun)
                    if process is not None and process.poll():
                        raise RuntimeError(f"the watchdog's process has exited with {process.returncode}")
                    process = watchdog.start_unless_running(self._folder) or process
        if answerer is not None:
            answerer.close()
        if process is not None:
            deadline.start(process.wait)
