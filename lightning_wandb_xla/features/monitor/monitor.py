"""One logger's ``stall_timeout`` and ``health``, for the cores of this process.

Guaranteed: a core is followed from its start to its end; no call waits for the device or for another core; a fault in
here costs one warning. When the last core has stopped, no thread, file or signal handler of ours is left.
"""

import functools
import subprocess
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from lightning_wandb_xla import deadline
from lightning_wandb_xla.features.base import Feature
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.features.monitor import logs, watchdog
from lightning_wandb_xla.features.monitor.health import Health
from lightning_wandb_xla.features.monitor.logs import CoreLog, Tee
from lightning_wandb_xla.features.monitor.pulse import Pulse
from lightning_wandb_xla.features.monitor.stacks import Answerer
from lightning_wandb_xla.job import failures, notes
from lightning_wandb_xla.metrics import steps
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.rows import Row, RowKind
from lightning_wandb_xla.upstream import xla_counters
from lightning_wandb_xla.upstream.lightning_metrics import step_key

#: The seconds between two uploads of the cores' logs.
LOG_PERIOD = 30.0


class _Followed(NamedTuple):
    pulse: Pulse
    health: Health | None
    log: CoreLog | None


class Monitor(Feature):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._folder, self._once = channel.folder, channel.once
        self._logs_saved_at, self._failures_at_save = time.monotonic(), 0
        self._cores: dict[int, _Followed] = {}
        self._lock = threading.RLock()
        self._tee: Tee | None = None
        self._stopped = threading.Event()
        self._server: Future[None] | None = None
        self._compiles_begun = 0

    def on_core_start(self, core: Core) -> None:
        owner = self.channel.owner
        timeout, has_health = owner.plan.options.stall_timeout, owner.plan.options.health
        if not owner.plan.options.monitors or not self._folder.exists():
            return
        if timeout is not None:
            watchdog.prepare(self._folder, timeout, core.host, owner.key, owner.plan.init)
        with self._lock:
            if cores.thread_ordinal() in self._cores:
                return
            health = Health(self._folder.path, self._warn) if has_health else None
            log = CoreLog(self._folder.path, core.ordinal) if has_health else None
            self._cores[cores.thread_ordinal()] = _Followed(Pulse(self._folder.path, core, self._on_step), health, log)
            if has_health and self._tee is None:
                self._tee = Tee(self._log_of_caller)
            if self._server is None:
                self._stopped, answerer = threading.Event(), None if timeout is None else Answerer(self._folder)
                self._compiles_begun = xla_counters.unfinished_compiles()
                self._server = deadline.start(functools.partial(self._serve, self._stopped, answerer))

    def on_core_end(self, core: Core, error: BaseException | None) -> None:
        self._stop([cores.thread_ordinal()], error)

    def on_core_switch(self) -> None:
        if self._mine() is not None:
            self._stop([cores.thread_ordinal()], None)

    def close(self) -> None:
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

    def on_fork(self) -> None:
        for followed in self._cores.values():
            steps.forget(followed.pulse)
        self._cores = {}

    def _log_of_caller(self) -> CoreLog | None:
        followed = self._cores.get(cores.thread_ordinal())
        return None if followed is None else followed.log

    def _mine(self) -> _Followed | None:
        followed = self._cores.get(cores.thread_ordinal()) if self._cores else None
        return followed if followed is not None and followed.pulse.thread == threading.get_ident() else None

    # From the training loop

    def on_progress(self, step: int | None) -> None:
        if (followed := self._mine()) is None:
            return
        if step is None:
            return followed.pulse.move()
        followed.pulse.resume(step)
        if followed.health is not None:
            followed.health.resume()

    def on_row(self, row: Row, core: Core) -> None:
        """Add the health values to the script's own row, since a row of ours would renumber each later one."""
        if (followed := self._mine()) is None:
            return
        followed.pulse.move()
        if followed.health is None or not self.channel.is_written_by(core):
            return
        values = followed.health.values()
        if not self.channel.is_companion:
            row.data.update({key: value for key, value in values.items() if key not in row.data})
        elif values:
            step = {step_key(): row.data[step_key()]} if type(row.data.get(step_key())) is int else {}
            self.channel.send(Row({**values, **step}, kind=RowKind.SEPARATE))

    def _on_step(self, step: int, seconds: float | None, waited: float | None) -> None:
        if (followed := self._mine()) and followed.health is not None:
            with self._once.trying("measure a step for health"):
                followed.health.on_step(step, seconds, waited)

    def _warn(self, cause: str, message: str) -> None:
        """Warn once a host, and not once a process."""
        if self._folder.claim(notes.WARNED.of(cause)):
            self._once(cause, message)

    # The cores' logs

    def on_tick(self) -> None:
        is_due = time.monotonic() > self._logs_saved_at + LOG_PERIOD
        if is_due or len(failures.found(self._folder)) > self._failures_at_save:
            self._save_logs()

    def after_last_flush(self) -> None:
        watchdog.wait_for_report(self._folder)
        self._save_logs()

    def _save_logs(self) -> None:
        self._logs_saved_at, self._failures_at_save = time.monotonic(), len(failures.found(self._folder))
        connection = self.channel.connection
        if connection is not None and (found := logs.changed(self._folder.path, connection.handle.dir)):
            self.channel.call("save the cores' logs", functools.partial(logs.save, found))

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
