"""Logs histograms of a model's gradients and parameters.

On XLA the statistics are a small graph of their own, which runs after the step's graph, on values that are already
computed. So the training graph is not compiled again. A fault in here never ends training.
"""

import functools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from lightning_wandb_xla import notices
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.metrics import histogram, steps, watch_parameters
from lightning_wandb_xla.metrics.recorder import Recorder
from lightning_wandb_xla.metrics.summary import Summary
from lightning_wandb_xla.metrics.watch_dtensors import DTensorWatch
from lightning_wandb_xla.metrics.watch_optimizers import Optimizers
from lightning_wandb_xla.metrics.watch_parameters import Named
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores, ownership
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.rows import Row, RowKind
from lightning_wandb_xla.upstream import lightning, lightning_metrics, torch, xla, xla_fsdp
from lightning_wandb_xla.upstream.lightning_metrics import step_key

KINDS = {"gradients": ("gradients",), "parameters": ("parameters",), "all": ("gradients", "parameters"), None: ()}

_GONE = (
    "values that are cleared or changed between the optimizer's step and the next sync, unless every core calls it:"
    " keeping them would change this core's graph alone. Call watch() on every core, or before the launch"
)


class Context(Protocol):
    """What a watch needs to know of its logger."""

    @property
    def folder(self) -> SharedFolder: ...

    @property
    def recorder(self) -> Recorder: ...

    @property
    def once(self) -> Once: ...

    @property
    def stage(self) -> str:
        """A name that the ranks share, for keys in the process group's store."""

    def mark_used(self) -> None: ...

    def core(self) -> cores.Core | None: ...

    def writer(self) -> Connection | None: ...

    def on_watched_row(self, row: Row) -> None: ...


@dataclass
class Watch:
    """What to watch, less the model. Pickles of format 1 name this class."""

    kinds: tuple[str, ...]
    freq: int
    log_graph: bool
    #: Counts the logger's models.
    index: int
    #: Whether every core watches. None: we will know after the first step.
    everywhere: bool | None


class Watcher:
    """One core's watch of one model. It does not keep the model alive."""

    def __init__(self, context: Context, model: nn.Module, watch: Watch, source: object) -> None:
        """``source`` is the process in which ``watch`` was called, or the copy of the logger that brought it."""
        self._context, self._model, self.source = context, weakref.ref(model), source
        self._kinds, self._freq, self._log_graph = watch.kinds, watch.freq, watch.log_graph
        self.index, self._everywhere, self.core = watch.index, watch.everywhere, cores.thread_core()
        #: Whether ``watch_model`` has asked for it, and so on every host.
        self.is_the_loggers = False
        #: It has been told to stop, but the other cores count on it in their collectives.
        self.is_silent = False
        self.has_stepped = self._was_muted = False
        self.optimizers = Optimizers()
        self._dtensors: DTensorWatch | None = None
        #: Gives the x-axis. Without it, our values join the next row that is logged.
        self._trainer: Callable[[], Any] = lambda: None
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._lone_gradients: list[tuple[Named, int]] = []
        self._scale = 1.0  # by which this step's gradients are too large
        self._to_hand_over: list[Callable[[], None]] = []
        self._data: dict[str, Any] = {}  # this step's row, which the gradients begin

    @property
    def model(self) -> nn.Module | None:
        """None once it is no longer watched."""
        return self._model()

    @property
    def watch(self) -> Watch:
        return Watch(self._kinds, self._freq, self._log_graph, self.index, self._everywhere)

    def follow(self, trainer: Any) -> None:
        """Plot against this Trainer's step."""
        if trainer is not None:
            self._trainer = weakref.ref(trainer)

    def tell_other_ranks(self, count: Callable[[], int]) -> None:
        """Say that this rank watches, once there is a process group. ``count`` numbers such calls."""
        if self._dtensors is None and (model := self.model) is not None and self._kinds and torch.in_process_group():
            name = f"{self._context.stage}/watch-{self.index}-{count()}"
            self._dtensors = DTensorWatch(model, self._kinds, self._freq, name, self._is_muted)
            steps.forget(self)  # so that it comes after that among the listeners

    def listen(self, on: bool) -> None:
        on = on and self.model is not None
        if self._dtensors is not None and on:
            self._dtensors.listen()
        elif self._dtensors is not None:
            self._dtensors.leave(self.has_stepped)
        (steps.listen if on else steps.forget)(self)

    def stop(self) -> None:
        self._model = weakref.ref(nn.Module())
        self.listen(False)

    def has_missed_training(self, explained: set[int]) -> bool:
        """``explained`` has the ids of the optimizers that train some watched model."""
        has_gradients = any(parameter.grad is not None for _, parameter in self._named())
        has_trained = has_gradients or bool(self.optimizers.suspects - explained)
        return self.model is not None and has_trained and not self.has_stepped and not self._was_muted

    def warn_of_unheld_parameters(self) -> None:
        for name in self.optimizers.unheld() if "gradients" in self._kinds else ():
            self._cannot("unheld", f"the gradients of parameters such as {name!r}, since no optimizer here holds them")

    # The optimizer's steps

    def _is_muted(self) -> bool:
        return (trainer := self._trainer()) is not None and lightning.mutes_loggers(trainer)

    def wants(self, optimizer: Optimizer) -> bool:
        self._was_muted = self._is_muted()
        if (model := self.model) is None or self._was_muted:
            return False
        is_new = id(optimizer) not in self.optimizers.own
        trains = self.optimizers.trains(optimizer, model, self.has_stepped)
        if is_new and self.optimizers.holds(optimizer):
            ownership.claim(model)
        return trains

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        self._data = {}
        if (self._steps.get(optimizer, 0) + 1) % self._freq or "gradients" not in self._kinds:
            return None
        return functools.partial(self._safely, self._take_gradients, optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._steps[optimizer] = count = self._steps.get(optimizer, 0) + 1
        self.has_stepped = True
        if count == 1 or count % self._freq == 0:  # it may have been given more since
            self.optimizers.note_parameters(optimizer, self.model or nn.Module())
        if count == 1:
            self._safely(self._begin)
        if count % self._freq == 0 and self._kinds:
            self._safely(self._log, optimizer)

    # The statistics

    def _safely(self, work: Callable[..., None], *args: Any) -> None:
        """Turn a fault of ours into a warning. The hand-over is outside, since it may raise the device's error."""
        self._to_hand_over = []
        try:
            work(*args)
        except Exception as error:
            notices.log.error("Could not watch a step", exc_info=error)
            self._cannot("fault", f"this step's values, because of {error!r}")
        while self._to_hand_over:
            self._to_hand_over.pop(0)()

    def _cannot(self, cause: str, what: str) -> None:
        if self._context.writer() is not None:
            self._context.once(f"watch {cause}", f"watch() cannot see {what}.")

    def _named(self) -> list[tuple[str, nn.Parameter]]:
        """Return the model's parameters. A tied one appears once."""
        return [] if (model := self.model) is None else list(model.named_parameters())

    def _on_xla(self) -> bool:
        return (model := self.model) is not None and any(map(xla.holds, model.parameters()))

    def _begin(self) -> None:
        if self._everywhere is None and self._on_xla() and cores.thread_core():  # no other kind shares a folder
            xla.after_next_sync(self._detect_all_cores_watch)
        if self._log_graph and (connection := self._context.writer()) is not None and connection.is_live:
            self._log_graph = False
            connection.run.summary[f"graph_{self.index}"] = watch_parameters.graph(self.model or nn.Module())

    def _detect_all_cores_watch(self) -> None:
        """Find out whether every core watches. By the end of the first step, each has called ``watch`` if it will."""
        xla.wait_for_device()
        present = self._context.folder.read_all(notes.WATCHES.of(self.index).each)
        self._everywhere = len(present) == xla.runtime().local_device_count()
        if self.has_xla_shards():
            self._everywhere &= len(set(map(tuple, present.values()))) == 1

    def has_xla_shards(self) -> bool:
        return bool(xla_fsdp.shards(self.model or nn.Module()))

    def _is_on_all_hosts(self) -> bool:
        has_other_hosts = (self._context.core() or cores.ONLY_CORE).has_other_hosts
        return bool(self._everywhere) and (self.is_the_loggers or not has_other_hosts)

    def _writer(self) -> Connection | None:
        return None if self.is_silent else self._context.writer()

    def _parameters(self) -> list[Named]:
        may_yet_learn = self._everywhere is None and max(self._steps.values(), default=0) <= 1
        sees_fsdp = None if may_yet_learn else self._is_on_all_hosts()
        found = watch_parameters.visible(self.model or nn.Module(), bool(self._everywhere), sees_fsdp, self._cannot)
        return [one._replace(name=self._prefix + one.name) for one in found]

    @property
    def _prefix(self) -> str:
        return f"graph_{self.index}" if self.index else ""

    def _take_gradients(self, optimizer: Optimizer) -> None:
        """Measure the gradients as the optimizer gets them: reduced across cores, unscaled and clipped."""
        ids, copies = set(map(id, steps.parameters_of(optimizer))), not self.optimizers.holds(optimizer)
        held = [one for one in self._parameters() if copies or id(one.tensor) in ids]
        found = [one._replace(tensor=one.tensor.grad) for one in held if one.tensor.grad is not None]
        if self._on_xla() and self._everywhere:
            self._summarize("gradients", found, optimizer)
        elif self._on_xla():
            # To touch one that was clipped in place, before the optimizer does, would reorder this core's graph alone.
            self._lone_gradients = [(one, torch.count_of_changes(one.tensor)) for one in found]
        elif self._context.writer() is not None:
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            self._scale = 1.0 if scale is None else float(scale)
            self._data = _as_row("gradients", found, self._scale)

    def _dtensors_row(self) -> dict[str, Any]:
        row: dict[str, Any] = {}
        names, part = [name for name, parameter in self._named() if torch.is_dtensor(parameter)], self._dtensors
        if names and (part is None or not part.is_agreed):
            self._cannot("not all", watch_parameters.NOT_ALL.format(names[0]))
        if part is None:
            return row
        if part.fault is not None:
            notices.log.error("Could not watch a step", exc_info=part.fault)
            self._cannot("fault", f"this step's values, because of {part.fault!r}")
        for name in part.unreduced:
            self._cannot("unreduced", f"large gradients such as that of {name!r}, which the ranks have yet to add up")
        found, part.found, part.fault = part.found, {}, None
        for (kind, name), stats in found.items():
            row.update(stats.divided_by(self._scale if kind == "gradients" else 1).as_row(kind, self._prefix + name))
        return row

    def _log(self, optimizer: Optimizer) -> None:
        sink, trainer, data = self._writer(), self._trainer(), self._data
        parameters = self._parameters() if "parameters" in self._kinds else []
        taken, self._lone_gradients = self._lone_gradients, []
        gradients = [one for one, count in taken if torch.count_of_changes(one.tensor) == count]
        if len(gradients) < len(taken):
            self._cannot("gone", _GONE)
        if self._on_xla():
            self._summarize("gradients", gradients, optimizer)
            self._summarize("parameters", parameters, optimizer)
        elif sink is not None:
            data.update(_as_row("parameters", parameters), **self._dtensors_row())
        when: dict[str, Any] = {"_timestamp": time.time()}
        if trainer is not None:
            when[step_key()] = lightning_metrics.logging_step(trainer)

        row = Row(when, kind=RowKind.MERGE_INTO_NEXT)

        def send(sink: Connection) -> None:
            if data:
                row.data.update(data)
                if row.on_read is not None:
                    row.on_read(row.data)
                sink.add(row)

        if sink is not None:
            if not getattr(optimizer, "found_inf", False):  # a scaler's overflow is routine, and its step is skipped
                self._context.on_watched_row(row)
            recorder = self._context.recorder
            self._to_hand_over.append(lambda: recorder.after_rows(functools.partial(send, sink), rows=1))

    def _summarize(self, kind: str, named: list[Named], optimizer: Optimizer) -> None:
        """Add the statistics of XLA tensors to this step's row, once they have been read."""
        is_writer, data, names = self._writer() is not None, self._data, [one.name for one in named]
        if not named or not (is_writer or self._everywhere):
            return
        summary = Summary([one.tensor for one in named], bool(self._everywhere), [one.shard for one in named])

        def add_to_row() -> None:
            if summary.fault is not None:
                return self._cannot("fault", f"this step's values, because of {summary.fault!r}")
            for name, stats in zip(names, summary.values or (), strict=True):
                if stats is None:
                    self._cannot("gone", _GONE)
                else:
                    data.update(stats.as_row(kind, name))

        keys = [(self.index, kind, id(optimizer))]
        job = add_to_row if is_writer else None
        self._to_hand_over.append(lambda: self._context.recorder.when_read(summary, keys, job, rows=0))


def _as_row(kind: str, named: list[Named], scale: float = 1.0) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for one, stats in zip(named, histogram.stats_of_all([one.tensor for one in named]), strict=True):
        row.update(stats.divided_by(scale).as_row(kind, one.name))
    return row
