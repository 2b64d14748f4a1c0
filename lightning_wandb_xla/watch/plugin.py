"""The models that one logger watches in this process, and how they travel with it in a pickle."""

import contextlib
import math
import numbers
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.rows import Row
from lightning_wandb_xla.rank import Rank, thread_rank
from lightning_wandb_xla.session.plugins import Plugin
from lightning_wandb_xla.watch import xla_shards
from lightning_wandb_xla.watch.watcher import Settings, Watcher, claim

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_wandb_xla.session.session import Session

_KINDS = {"gradients": ("gradients",), "parameters": ("parameters",), "all": ("gradients", "parameters"), None: ()}
#: The keys under which pickles of format 2 hold the first fields of ``Settings``. They must never change.
_STORED_KEYS = ("kinds", "freq", "log_graph", "index", "everywhere")

Models = nn.Module | Sequence[nn.Module]


class Watches(Plugin):
    """Keeps a ``Watcher`` for each watched model. PJRT threads share this object, and each has its own models."""

    survives_fork = True

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        #: It keeps those that have stopped too, since a later model must not take their keys.
        self._watchers: list[Watcher] = []

    def _visible(self) -> list[Watcher]:
        """Return the watchers that were made by the calling rank, or before there were ranks."""
        # A sibling's `restore` may remove one meanwhile, and a loop over the list itself would then skip the next.
        return [watcher for watcher in list(self._watchers) if watcher.rank in (None, thread_rank())]

    def of_this_rank(self) -> list[Watcher]:
        """Return the calling rank's watchers that are still wanted."""
        return [watcher for watcher in self._visible() if watcher.model is not None and not watcher.is_stopped]

    # What the script asks for

    def add(self, model: nn.Module, log: str | None, log_freq: Any, log_graph: bool, everywhere: bool = False) -> None:
        """Watch a model, or change how it is watched. With ``everywhere``, every rank is known to make this call."""
        if log not in _KINDS:
            raise ValueError(f"Cannot watch {log!r}. Use 'gradients', 'parameters', 'all' or None.")
        if not isinstance(log_freq, numbers.Real):
            raise ValueError(f"The watch frequency counts optimizer steps, so it must be a number, not {log_freq!r}.")
        log_freq = math.ceil(min(max(float(log_freq), 1), sys.maxsize))  # wandb's own logs once it has counted that far
        if not isinstance(model, nn.Module):
            raise TypeError(f"watch() takes a torch.nn.Module, not {type(model).__name__}.")
        trainer, model = getattr(model, "_trainer", None), _unwrap(model)
        claim(model)
        self.session.mark_used()
        self.unwatch(model)
        index = max([watcher.settings.index + 1 for watcher in self._visible()], default=0)
        earlier = {watcher.model: watcher for watcher in self._visible()}.get(model)
        if earlier:
            if earlier.has_xla_shards():
                return earlier.keep_settings(_KINDS[log], log_freq)
            index = earlier.settings.index
        is_known = everywhere or self.session.is_only_rank()
        settings = Settings(_KINDS[log], log_freq, log_graph, index, is_known or None, everywhere)
        self._start(model, settings, thread_rank()).follow(trainer)

    def add_on_every_rank(self, model: nn.Module, log: str | None, log_freq: int) -> None:
        """Do what ``watch_model`` asks for, unless the script watches the model itself."""
        if log and all(watcher.model is not _unwrap(model) for watcher in self.of_this_rank()):
            self.add(model, log, log_freq, log_graph=True, everywhere=True)

    def watch(
        self,
        models: Models,
        criterion: object = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        """Watch one model or several, with the arguments of ``run.watch``."""
        for model in _as_list(models):
            self.add(model, log, log_freq, log_graph)

    def unwatch(self, models: Models | None = None) -> None:
        for watcher in self.of_this_rank():
            if models is None or watcher.model in map(_unwrap, _as_list(models)):
                watcher.stop()

    def follow(self, trainer: "Trainer", log: str | None, log_freq: int) -> None:
        """Plot against this Trainer's step. With ``log``, also watch its model, as every rank will."""
        self.add_on_every_rank(trainer.lightning_module, log, log_freq)
        for watcher in self.of_this_rank():
            watcher.follow(trainer)

    def _start(self, model: nn.Module, settings: Settings, source: object) -> Watcher:
        watcher = Watcher(self.session, model, settings, source, len(self._visible()))
        self._watchers.append(watcher)
        watcher.start()
        return watcher

    # Pickles

    def as_data(self, copy: object) -> list[tuple[nn.Module | None, dict[str, object]]]:
        """Return the watches for a pickle. ``copy`` is what ``restore`` gave this logger, or None if it is no copy."""
        return [
            (watcher.model, dict(zip(_STORED_KEYS, watcher.settings, strict=False)))
            for watcher in self.of_this_rank()
            if watcher.source in (copy, thread_rank())
        ]

    def restore(self, data: list[tuple[nn.Module, dict[str, Any]]]) -> object:
        """Start a pickle's watches. The models may still be empty, since they may hold the logger being unpickled."""
        for watcher in self._visible():
            if watcher.model is None and watcher.rank == thread_rank():  # or each deepcopy would leave one behind
                self._watchers.remove(watcher)
        copy = object()
        for model, stored in data:
            self._start(model, Settings(*[stored[key] for key in _STORED_KEYS]), copy)
        return copy

    # The session's hooks

    @contextlib.contextmanager
    def on_rank(self, rank: Rank) -> Iterator[None]:
        for watcher in self.of_this_rank():
            watcher.start()
        yield
        if rank.is_global_zero:
            self._warn_of_what_was_missed()

    def on_row(self, row: Row, rank: Rank) -> None:
        """Begin to listen, if this row is the first use of a logger from an old checkpoint."""
        for watcher in self.of_this_rank():
            watcher.start()

    def on_finish(self, client: RunClient | None) -> None:
        if client:
            self._warn_of_what_was_missed()
        for watcher in self._watchers:
            watcher.stop()

    def _warn_of_what_was_missed(self) -> None:
        # A PJRT thread trains a copy of the model, whose watcher has the index of the original's.
        stepped = {watcher.settings.index for watcher in self._watchers if watcher.held_names}
        for watcher in self.of_this_rank():
            watcher.warn_of_what_was_missed(stepped)


def _as_list(models: Any) -> Sequence[nn.Module]:
    return models if isinstance(models, list | tuple) else [models]


def _unwrap(model: Any) -> nn.Module:
    """Return the user's own module, if Fabric has wrapped it. Its parameters have the names that the user knows.

    XLA's FSDP takes them out of that module, and then only its own wrapper has them all.
    """
    if type(model).__name__ != "_FabricModule":
        return model
    return model._forward_module if xla_shards.is_fsdp(model._forward_module) else model.module
