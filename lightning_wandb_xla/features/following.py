"""The base of features that keep something for each core, from its start to its end."""

import threading
from typing import Generic, TypeVar

from lightning_wandb_xla.features.base import Feature
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core

T = TypeVar("T")


class CoreFeature(Feature, Generic[T]):
    """Calls ``start`` once as a core begins, and ``stop`` once as it ends or turns to another logger."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        #: By ``thread_ordinal``.
        self.by_core: dict[int, T] = {}
        self._threads: dict[int, int] = {}
        self.lock = threading.RLock()

    def start(self, core: Core) -> T:
        raise NotImplementedError

    def stop(self, kept: T, error: BaseException | None) -> None:
        raise NotImplementedError

    def mine(self) -> T | None:
        """Return what is kept for the calling thread, if that is the one in which the core began."""
        key = cores.thread_ordinal() if self.by_core else None
        return self.by_core.get(key) if key is not None and self._threads.get(key) == threading.get_ident() else None

    def on_core_start(self, core: Core) -> None:
        with self.lock:
            if (key := cores.thread_ordinal()) not in self.by_core and self.channel.folder.exists():
                self._threads[key], self.by_core[key] = threading.get_ident(), self.start(core)

    def on_core_end(self, core: Core, error: BaseException | None) -> None:
        self._stop([cores.thread_ordinal()], error)

    def on_core_switch(self) -> None:
        if self.mine() is not None:
            self._stop([cores.thread_ordinal()], None)

    def close(self) -> None:
        self._stop(list(self.by_core), None)

    def _stop(self, keys: list[int], error: BaseException | None) -> None:
        with self.lock:
            for key in keys:
                if key in self.by_core:
                    self.stop(self.by_core.pop(key), error)

    def on_fork(self) -> None:
        self.by_core = {}
