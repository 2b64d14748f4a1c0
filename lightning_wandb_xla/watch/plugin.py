"""The models that one logger watches in this process, and how they travel with it."""

import dataclasses
import itertools
import os
from typing import Any

from torch import nn

from lightning_wandb_xla.job import notes
from lightning_wandb_xla.metrics import steps
from lightning_wandb_xla.metrics.watch import KINDS, Context, Watch, Watcher
from lightning_wandb_xla.ranks import cores, ownership
from lightning_wandb_xla.upstream import lightning


def _check(log: str | None, log_freq: int) -> None:
    if log not in KINDS:
        raise ValueError(f"Cannot watch {log!r}. Use 'gradients', 'parameters', 'all' or None.")
    if not isinstance(log_freq, int) or log_freq < 1:
        raise ValueError(f"The watch frequency counts optimizer steps, so it must be 1 or more, not {log_freq!r}.")


def _as_list(models: Any) -> list[Any]:
    return list(models) if isinstance(models, list | tuple) else [models]


class WatchList:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._watchers: list[Watcher] = []
        self._is_listening = False
        self._told = itertools.count()

    def listen(self, on: bool) -> None:
        """Follow optimizer steps, or stop to. While the logger has no run, torch's optimizers are left alone."""
        self._is_listening = on
        for watcher in list(self._watchers):
            watcher.listen(on)

    def tell_other_ranks(self) -> None:
        """Enter the watches in the process group's store, if there is one by now."""
        for watcher in self.of_this_core() if self._is_listening else ():
            watcher.tell_other_ranks(self._told.__next__)
            watcher.listen(True)

    def of_this_core(self) -> list[Watcher]:
        """Return the calling core's watchers. PJRT threads share the list, and each has a copy of the model."""
        core = cores.thread_core()
        return [one for one in list(self._watchers) if one.core in (None, core) and one.model is not None]

    def add(self, model: nn.Module, log: str | None, log_freq: int, log_graph: bool, everywhere: bool = False) -> None:
        """Watch a model, or change how it is watched. ``everywhere``: every core is known to make this call."""
        _check(log, log_freq)
        if not isinstance(model, nn.Module):
            raise TypeError(f"watch() takes a torch.nn.Module, not {type(model).__name__}.")
        trainer, model = lightning.trainer_of(model), lightning.unwrapped(model)
        ownership.claim(model)
        mine, core = [one for one in self._watchers if one.core in (None, cores.thread_core())], self._context.core()
        following = max((one.index + 1 for one in mine), default=0)
        index = next((one.index for one in mine if one.model is model), following)
        if bound := next((one for one in mine if one.model is model and one.has_xla_shards()), None):
            return self._go_on_with(bound, log, log_freq)
        self.unwatch(model)
        self._context.mark_used()
        if core is not None:
            self._context.folder.post(notes.WATCHES.of(index, core.ordinal), [log, log_freq])
        is_known = everywhere or core is None or core.world == 1
        watch = Watch(KINDS[log], log_freq, log_graph, index, is_known or None)
        watcher = self._start(model, watch, os.getpid())
        watcher.is_the_loggers = everywhere
        watcher.follow(trainer)
        self.tell_other_ranks()

    def _go_on_with(self, watcher: Watcher, log: str | None, log_freq: int) -> None:
        """Keep a watch of XLA FSDP's shards as it is. If this core alone changed it, the others would hang."""
        watcher.is_silent = log is None
        if log is not None and (watcher.watch.kinds, watcher.watch.freq) != (KINDS[log], log_freq):
            self._context.once(
                "watch again", "watch() keeps the first settings of a model under XLA's FSDP, which all cores share."
            )

    def add_on_every_core(self, model: nn.Module, log: str | None, log_freq: int) -> None:
        """Do what ``watch_model`` asks for, unless the script watches the model itself."""
        if log is not None and all(one.model is not lightning.unwrapped(model) for one in self.of_this_core()):
            self.add(model, log, log_freq, log_graph=True, everywhere=True)

    def _start(self, model: nn.Module, watch: Watch, source: object) -> Watcher:
        self._watchers.append(watcher := Watcher(self._context, model, watch, source))
        if self._is_listening:
            steps.listen(watcher)
        return watcher

    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        """Watch one model or several, with the arguments of ``run.watch``."""
        for model in _as_list(models):
            self.add(model, log, log_freq, log_graph)

    def unwatch(self, models: Any = None) -> None:
        for watcher in self.of_this_core():
            if models is not None and watcher.model not in map(lightning.unwrapped, _as_list(models)):
                continue
            if watcher.has_xla_shards():
                self._go_on_with(watcher, None, 0)
            else:
                watcher.stop()

    def follow(self, trainer: Any, log: str | None, log_freq: int) -> None:
        """Plot against this Trainer's step. With ``log``, also watch its model, as every core will."""
        self.add_on_every_core(trainer.lightning_module, log, log_freq)
        for watcher in self.of_this_core():
            watcher.follow(trainer)

    def warn_of_what_was_missed(self) -> None:
        mine, of_all_cores = self.of_this_core(), list(self._watchers)  # each PJRT thread trains a copy of the model
        explained = {optimizer for one in of_all_cores for optimizer in one.optimizers.own}
        missed = {one.index for one in mine if one.has_missed_training(explained)}
        if missed - {one.index for one in of_all_cores if one.has_stepped}:
            self._context.once(
                "watch unused",
                "watch() logged nothing for a model, since no torch optimizer that holds its parameters took a step. It"
                " cannot follow one that holds a partition of the weights. If yours holds whole copies, keep the"
                " model's own gradients until after its step.",
            )
        for watcher in mine:
            watcher.warn_of_unheld_parameters()

    def as_data(self, copy: object) -> list[tuple[nn.Module | None, dict[str, Any]]]:
        """Return the watches for a pickle. ``copy`` is what ``restore`` gave this logger, or None if it is no copy."""
        found = [one for one in self.of_this_core() if one.source in (copy, os.getpid())]
        found = found if copy else [one for one in self.of_this_core() if isinstance(one.source, int)]
        return [(one.model, dataclasses.asdict(one.watch)) for one in found]

    def restore(self, data: list[tuple[nn.Module, dict[str, Any]]]) -> object:
        """Start a pickle's watches. The models may still be empty, since they may hold the logger being unpickled."""
        for watcher in [one for one in list(self._watchers) if one.model is None and one.core == cores.thread_core()]:
            steps.forget(watcher)  # or each deepcopy of the logger would leave one behind
            self._watchers.remove(watcher)
        copy = object()
        for model, watch in data:
            self._start(model, Watch(**watch), copy)
        return copy
