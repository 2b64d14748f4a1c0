"""One logger's beats, for ``stall_timeout`` and the ``health/`` values, for the cores of this process.

Guaranteed: a stage is followed from its start to its end; no call waits for the device or for another core; a fault in
here costs one warning. When the last core has stopped, no thread, file or signal handler of ours is left.
"""

import functools
import threading
from typing import NamedTuple

from lightning_wandb_xla import deadline
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.features.following import CoreFeature
from lightning_wandb_xla.features.monitor import arrivals, watchdog
from lightning_wandb_xla.features.monitor.health import Health
from lightning_wandb_xla.features.monitor.pulse import Pulse
from lightning_wandb_xla.features.monitor.server import Server, Startup
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.rows import Row, RowKind
from lightning_wandb_xla.upstream.lightning_metrics import step_key


class _Followed(NamedTuple):
    pulse: Pulse
    health: Health | None


class Monitor(CoreFeature[_Followed]):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._folder, self._once = channel.folder, channel.once
        self._server: Server | None = None
        self._startup: Startup | None = None

    @property
    def _timeout(self) -> float | None:
        return self.channel.owner.plan.options.stall_timeout

    def _prepare_watchdog(self, host: int) -> None:
        if self._timeout is not None:
            owner = self.channel.owner
            watchdog.prepare(self._folder, self._timeout, host, owner.key, owner.plan.init)

    # Until the first core has begun

    def on_stage_start(self) -> None:
        if self._timeout is not None and not self.by_core and self._startup is None and self._folder.exists():
            self._prepare_watchdog(host=0)
            self._startup = Startup(self.channel, self._timeout)

    def on_stage_end(self, had_workers: bool) -> None:
        self._end_startup()

    def _end_startup(self) -> None:
        startup, self._startup = self._startup, None
        if startup is not None:
            startup.stop()

    def on_connecting(self, rank: int, world: int, connected: threading.Event) -> None:
        if self._timeout is not None:
            deadline.start(functools.partial(arrivals.count, self._folder, rank, world, connected, self._timeout))

    # The cores

    def start(self, core: Core) -> _Followed:
        self._end_startup()
        self._prepare_watchdog(core.host)
        health = Health(self.channel) if self.channel.owner.plan.options.health else None
        pulse = Pulse(self._folder.path, core, self._on_step)
        if self._server is None:
            self._server = Server(self.channel, self._look)
        return _Followed(pulse, health)

    def _look(self) -> bool:
        for followed in list(self.by_core.values()):
            followed.pulse.look()
        return self._timeout is not None

    def stop(self, kept: _Followed, error: BaseException | None) -> None:
        kept.pulse.stop()
        if not self.by_core and self._server is not None:
            self._server.stop()
            self._server = None

    def after_last_flush(self) -> None:
        watchdog.wait_for_report(self._folder)

    def close(self) -> None:
        self._end_startup()
        super().close()

    # From the training loop

    def on_progress(self, step: int | None) -> None:
        if (followed := self.mine()) is None:
            return
        if step is None:
            return followed.pulse.move()
        followed.pulse.resume(step)
        if followed.health is not None:
            followed.health.resume()

    def on_row(self, row: Row, core: Core) -> None:
        """Add the health values to the script's own row, since a row of ours would renumber each later one."""
        if (followed := self.mine()) is None:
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

    def _on_step(self, seconds: float | None, waited: float | None) -> None:
        if (followed := self.mine()) and followed.health is not None:
            with self._once.trying("measure a step for health"):
                followed.health.on_step(seconds, waited)
