"""What a feature is, and the list that calls each one.

To add a feature, subclass ``Feature`` in a module of this folder, and give it a line in ``FEATURES``. If it needs an
argument of the logger, add that to ``run.plan.Options``, ``adapter.arguments`` and the logger's signature.
"""

import pkgutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.metrics.values import Sink
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run import sender
from lightning_wandb_xla.run.plan import Options
from lightning_wandb_xla.run.rows import Row

#: Each feature's "module:class", and when it is on. They are called in this order. One that is off is not imported.
FEATURES: dict[str, Callable[[Options], bool]] = {
    "labels:ShareLabels": lambda options: True,
    "failures:ShowFailures": lambda options: True,
    "pending_keys:WarnOfLoneKeys": lambda options: options.defer,
    "monitor.monitor:Monitor": lambda options: options.monitors,
    "monitor.logs:KeepLogs": lambda options: options.health,
    "diagnose:Diagnose": lambda options: options.health,
    "monitor.link:LinkHosts": lambda options: options.monitors,
    "per_core:PerCore": lambda options: options.per_core,
    "checkpoints:UploadCheckpoints": lambda options: options.log_model,
}
#: The seconds between two calls of ``on_tick``.
TICK = 0.5


class Feature:
    """One logger's feature in one process, the launcher included. Each method is optional.

    An exception in a method costs a warning, and stops neither training nor the next feature.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    def on_open(self) -> None:
        """This process has created the run or attached to it, so ``channel.call`` and ``channel.send`` reach it.

        That may happen in the launcher, in the writer's process, and for a host's companion run.
        """

    def on_tick(self) -> None:
        """Called every ``TICK`` in a background thread, while this process has the run open. It must not take long."""

    def on_stage_start(self) -> None:
        """Called in the launcher, before ``fit``, ``test`` or a Fabric launch."""

    def on_stage_end(self, had_workers: bool) -> None:
        """Called in the launcher, however the stage has ended."""

    def on_connecting(self, rank: int, world: int, connected: threading.Event) -> None:
        """This process calls ``init_process_group``. The event is set once that has returned or raised."""

    def on_disconnecting(self) -> None:
        """This process is about to destroy its process group. Let go of the store."""

    def on_sigterm(self) -> None:
        """The process that ends the run has got SIGTERM, and may or may not die of it."""

    def on_core_start(self, core: Core) -> None:
        """Called in the core's thread as it begins to work with this logger, perhaps more than once."""

    def on_row(self, row: Row, core: Core) -> tuple[Row, Sink | None] | None:
        """Called on every core for each of the script's rows. It may add to the row, or return a further one."""

    def on_watched_row(self, row: Row) -> None:
        """Called on the writer for each row of ``watch``. Its values are there only once it is read."""

    def on_progress(self, step: int | None) -> None:
        """The calling core has ended a batch. With a ``step``, training begins or goes on there."""

    def on_checkpoints(self, source: str, checkpoints: list[dict[str, Any]], are_due: bool) -> None:
        """Called on the writer, with all that a checkpoint callback keeps now."""

    def on_core_switch(self) -> None:
        """The calling core works with another logger from now on."""

    def on_core_end(self, core: Core, error: BaseException | None) -> None:
        """The calling core is done for now. Its rows are on their way, and the channel is flushed next."""

    def before_last_flush(self) -> None:
        """The run is about to be finished by this process."""

    def after_last_flush(self) -> None:
        """The run has all its rows, and is still open."""

    def close(self) -> None:
        """Leave no thread, file or hook behind."""

    def on_fork(self) -> None:
        """Called in a forked child, which must leave its parent's files alone. No other call follows."""


class FeatureList:
    """Calls each feature that is on, inside a fault boundary of its own."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._features: dict[str, Feature] = {}  # replaced and never changed, since other threads are reading it
        self._closed = threading.Event()
        self._ticker: Future[None] | None = None
        self.turn_on(channel.owner.plan.options)

    def turn_on(self, options: Options) -> None:
        """Add those that these options ask for."""
        wanted = [name for name, is_on in FEATURES.items() if name in self._features or is_on(options)]
        new = {name: _class(name)(self._channel) for name in wanted if name not in self._features}
        self._features = {name: new.get(name) or self._features[name] for name in wanted}
        if self._channel.connection is not None:
            self._call(new, lambda feature: feature.on_open())

    def each(self, call: Callable[[Feature], Any]) -> list[Any]:
        """Call ``call(feature)`` for each, and return the results that are not None."""
        return self._call(self._features, call)

    def _call(self, features: dict[str, Feature], call: Callable[[Feature], Any]) -> list[Any]:
        results = []
        for name, feature in features.items():
            try:
                results.append(call(feature))
            except Exception as error:
                self._channel.once.failed(f"run the feature {name.partition(':')[2]}", error)
        return [result for result in results if result is not None]

    def open(self) -> None:
        self.each(lambda feature: feature.on_open())
        # Not on the sender's thread, which may be waiting for wandb.
        self._ticker = deadline.start(self._keep_ticking)

    def _keep_ticking(self) -> None:
        while not self._closed.wait(TICK):
            self.each(lambda feature: feature.on_tick())

    def close(self) -> None:
        self._closed.set()
        self.each(lambda feature: feature.close())
        if self._ticker is not None:
            deadline.wait(self._ticker, sender.DEADLINE)


def _class(name: str) -> type[Feature]:
    return pkgutil.resolve_name(f"{__package__}.{name}")
