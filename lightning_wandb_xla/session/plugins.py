"""What a logger does beside sending rows. Each such feature is a ``Plugin``, which is imported only if it is used."""

import contextlib
import enum
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.rows import Row
from lightning_wandb_xla.rank import Rank, thread_key
from lightning_wandb_xla.session.options import LoggerOptions
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.util import threads

if TYPE_CHECKING:
    from lightning_wandb_xla.session.session import Session

P = TypeVar("P", bound="Plugin")
#: The plugin that each option turns on. Others are made by ``Session.plugin``, on first use.
_BY_OPTION = {
    "stall_timeout": "stalls.plugin:Stalls",
    "health": "health.plugin:Health",
    "per_core": "per_core:PerCore",
    "log_model": "log_model:UploadCheckpoints",
}


def load(name: str) -> Any:
    """Import a "module:name" of a feature. Features stand above the session, which so knows them only by name."""
    return pkgutil.resolve_name(f"lightning_wandb_xla.{name}")


class Workers(enum.Enum):
    """How a main process starts its ranks, unless it is one of them."""

    XLA = "by torch-xla's launcher"
    MULTIPROCESSING = "by spawn or fork"


class Plugin:
    """One logger's feature in one process, the main process included.

    Each hook is optional. An exception in one costs a warning, and stops neither training nor the next plugin. The
    script's exception is not raised inside a hook's context: ``session.job`` has it by the time the context ends.
    """

    #: Whether a forked child goes on with this very object. If not, it makes a new one, and calls the old no more.
    survives_fork = False

    def __init__(self, session: "Session") -> None:
        self.session = session

    def on_launch(self, workers: Workers | None) -> AbstractContextManager[None]:
        """Wrap a stage (``fit``, ``test``, a Fabric launch) in the process that starts it."""
        return contextlib.nullcontext()

    def on_rank(self, rank: Rank) -> AbstractContextManager[None]:
        """Wrap one rank's work, from when its rank is known.

        It begins in the rank's thread. It ends there too, after the rank's rows have been read and before they are
        flushed, unless another thread ends the run first.
        """
        return contextlib.nullcontext()

    def on_row(self, row: Row, rank: Rank) -> None:
        """See a row before it is recorded, on every rank. The plugin may add to it."""

    def on_tick(self, client: RunClient | None) -> None:
        """Do periodic work, in the housekeeper's thread. ``client`` is ``session.host_client``."""

    def on_finish(self, client: RunClient | None) -> None:
        """Make the last updates, and leave nothing behind. The run has all its rows, and no other hook follows.

        ``client`` is None unless this process is about to end the run.
        """


class Plugins:
    """Calls each plugin of one session inside a fault boundary of its own."""

    def __init__(self, session: "Session", parents: "Plugins | None" = None) -> None:
        self._session = session
        #: Replaced and never changed, since other threads are reading it.
        self._all: dict[type[Plugin], Plugin] = {}
        if parents is not None:
            self._all = {kind: plugin for kind, plugin in parents._all.items() if plugin.survives_fork}
        #: For each ``thread_key``, its rank and the plugins' open contexts.
        self._ranks: dict[int, tuple[Rank, dict[Plugin, ExitStack]]] = {}
        self._lock = threads.new_lock()
        self.see_rows = self.tick = False

    def turn_on(self, options: LoggerOptions) -> None:
        for option, name in _BY_OPTION.items():
            if getattr(options, option):
                self.get(load(name))

    def get(self, kind: type[P]) -> P:
        """Return the plugin of this kind. One that is new to a rank at work gets its ``on_rank`` now."""
        with self._lock:
            if kind not in self._all:
                self._all = {**self._all, kind: kind(self._session)}
            self.see_rows |= kind.on_row is not Plugin.on_row
            self.tick |= kind.on_tick is not Plugin.on_tick
        registry.start_housekeeper()
        started = self._ranks.get(thread_key())
        if started:
            self.start_rank(started[0])
        return cast(P, self._all[kind])

    def each(self, call: Callable[[Plugin], object]) -> None:
        for plugin in self._all.values():
            try:
                call(plugin)
            except Exception as error:
                self._session.warnings.report_error(f"run the plugin {type(plugin).__name__}", error)

    def start_launch(self, workers: Workers | None, stack: ExitStack) -> None:
        self.each(lambda plugin: stack.enter_context(self._guarded(plugin, plugin.on_launch(workers))))

    def start_rank(self, rank: Rank) -> None:
        """Enter each plugin's ``on_rank`` for the calling rank, unless that has happened."""
        _, contexts = self._ranks.setdefault(thread_key(), (rank, {}))

        def enter(plugin: Plugin) -> None:
            if plugin not in contexts:
                contexts[plugin] = ExitStack()
                contexts[plugin].enter_context(self._guarded(plugin, plugin.on_rank(rank)))

        self.each(enter)

    def stop_rank(self, key: int) -> None:
        _, contexts = self._ranks.pop(key, (None, {}))
        for context in contexts.values():
            context.close()

    def finish(self, client: RunClient | None) -> None:
        for key in list(self._ranks):
            self.stop_rank(key)
        self.each(lambda plugin: plugin.on_finish(client))

    @contextlib.contextmanager
    def _guarded(self, plugin: Plugin, context: AbstractContextManager[None]) -> Iterator[None]:
        context.__enter__()
        try:
            yield
        finally:
            with self._session.warnings.warn_on_error(f"run the plugin {type(plugin).__name__}"):
                context.__exit__(None, None, None)
