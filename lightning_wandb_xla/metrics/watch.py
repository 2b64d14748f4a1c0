"""Logs histograms of a model's gradients and parameters.

On XLA the statistics are a small graph of their own, which runs after the step's graph, on values that are already
computed. So the training graph is not compiled again. A fault in here never ends training.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import wandb
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_wandb_xla import notices
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.metrics import histogram
from lightning_wandb_xla.metrics.recorder import Recorder
from lightning_wandb_xla.metrics.summary import Summary
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores, ownership
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.rows import Row, RowKind
from lightning_wandb_xla.upstream import lightning, lightning_metrics, torch, xla
from lightning_wandb_xla.upstream.lightning_metrics import step_key

KINDS = {"gradients": ("gradients",), "parameters": ("parameters",), "all": ("gradients", "parameters"), None: ()}

_GONE = (
    "values that are cleared or changed between the optimizer's step and the next sync, unless every core calls it:"
    " keeping them would change this core's graph alone. Call watch() on every core, or before the launch"
)
_SPMD = (
    "an SPMD model on several hosts unless it knows that each host watches it. Call watch() before the model is moved"
    " to the device, or give the logger watch_model="
)


class Context(Protocol):
    """What a watch needs to know of its logger."""

    @property
    def folder(self) -> SharedFolder: ...

    @property
    def recorder(self) -> Recorder: ...

    @property
    def once(self) -> Once: ...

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
        self._thread = threading.current_thread()
        self.has_stepped = False
        self._has_own_optimizer = self._suspects_copies = self._is_muted = False
        #: Gives the x-axis. Without it, our values join the next row that is logged.
        self._trainer: Callable[[], Any] = lambda: None
        self._holds: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._lone_gradients: list[tuple[str, Tensor, int]] = []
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

    def stop(self) -> None:
        self._model = weakref.ref(nn.Module())

    def has_missed_training(self) -> bool:
        has_trained = self._suspects_copies or any(parameter.grad is not None for _, parameter in self._named())
        return self.model is not None and has_trained and not self.has_stepped and not self._is_muted

    # The optimizer's steps

    def wants(self, optimizer: Optimizer) -> bool:
        self._is_muted = (trainer := self._trainer()) is not None and lightning.mutes_loggers(trainer)
        if self.model is None or self._is_muted:
            return False
        if optimizer not in self._holds:
            self._holds[optimizer] = not _ids(optimizer).isdisjoint(map(id, self.model.parameters()))
            if self._holds[optimizer]:
                self._has_own_optimizer = True
                ownership.claim(self.model)
        return self._holds[optimizer] or self._holds_copies(optimizer)

    def _holds_copies(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer trains copies of the model's weights.

        As with master weights in float32: it has as many values as the model, whose gradients no other has used. So has
        the optimizer of any model of the same size, such as a sibling thread's copy.
        """
        if self._has_own_optimizer:
            return False
        if self.has_stepped:
            return optimizer in self._steps
        trained = [parameter for _, parameter in self._named() if parameter.requires_grad]
        size = sum(parameter.numel() for group in optimizer.param_groups for parameter in group["params"])
        matches = size == sum(parameter.numel() for parameter in trained)
        may_train_here = self._thread in (threading.main_thread(), threading.current_thread())
        has_gradients = any(parameter.grad is not None for parameter in trained)
        self._suspects_copies |= matches and (may_train_here or has_gradients)
        return matches and may_train_here and has_gradients

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        self._data = {}
        if (self._steps.get(optimizer, 0) + 1) % self._freq or "gradients" not in self._kinds:
            return None
        return functools.partial(self._safely, self._take_gradients, optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._steps[optimizer] = count = self._steps.get(optimizer, 0) + 1
        self.has_stepped = True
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
            connection.run.summary[f"graph_{self.index}"] = _graph(self.model or nn.Module())

    def _detect_all_cores_watch(self) -> None:
        """Find out whether every core watches. By the end of the first step, each has called ``watch`` if it will."""
        xla.wait_for_device()
        present = self._context.folder.read_all(notes.WATCHES.of(self.index).each)
        self._everywhere = len(present) == xla.runtime().local_device_count()

    def _parameters(self) -> list[tuple[str, Tensor]]:
        prefix = f"graph_{self.index}" if self.index else ""
        visible: list[tuple[str, Tensor]] = []
        may_miss_hosts = not self._everywhere and xla.is_spmd()
        for name, parameter in self._named():
            if torch.is_sharded(parameter):
                self._cannot("sharded", f"sharded parameters such as {name!r}: gathering them takes a collective")
            elif may_miss_hosts and xla.holds(parameter):
                self._cannot("spmd", _SPMD)
            elif parameter.is_complex():
                self._cannot("complex", f"complex parameters such as {name!r}")
            elif parameter.numel():
                visible.append((prefix + name, parameter))
        return visible

    def _take_gradients(self, optimizer: Optimizer) -> None:
        """Measure the gradients as the optimizer gets them: reduced across cores, unscaled and clipped."""
        ids, copies = _ids(optimizer), not self._holds[optimizer]
        found = [(name, p.grad) for name, p in self._parameters() if (copies or id(p) in ids) and p.grad is not None]
        if self._on_xla() and self._everywhere:
            self._summarize("gradients", found, optimizer)
        elif self._on_xla():
            # To touch one that was clipped in place, before the optimizer does, would reorder this core's graph alone.
            self._lone_gradients = [(name, grad, torch.count_of_changes(grad)) for name, grad in found]
        elif self._context.writer() is not None:
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            self._data = _as_row("gradients", [(name, grad if scale is None else grad / scale) for name, grad in found])

    def _log(self, optimizer: Optimizer) -> None:
        sink, trainer, data = self._context.writer(), self._trainer(), self._data
        parameters = self._parameters() if "parameters" in self._kinds else []
        taken, self._lone_gradients = self._lone_gradients, []
        gradients = [(name, grad) for name, grad, count in taken if torch.count_of_changes(grad) == count]
        if len(gradients) < len(taken):
            self._cannot("gone", _GONE)
        if self._on_xla():
            self._summarize("gradients", gradients, optimizer)
            self._summarize("parameters", parameters, optimizer)
        elif sink is not None:
            data.update(_as_row("parameters", parameters))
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

    def _summarize(self, kind: str, named: list[tuple[str, Tensor]], optimizer: Optimizer) -> None:
        """Add the statistics of XLA tensors to this step's row, once they have been read."""
        is_writer, data, names = self._context.writer() is not None, self._data, [name for name, _ in named]
        if not named or not (is_writer or self._everywhere):
            return
        summary = Summary([tensor for _, tensor in named], on_every_core=bool(self._everywhere))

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


def _as_row(kind: str, named: list[tuple[str, Tensor]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for (name, _), stats in zip(named, histogram.stats_of_all([tensor for _, tensor in named]), strict=True):
        row.update(stats.as_row(kind, name))
    return row


def _ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _graph(model: nn.Module) -> Any:
    graph = wandb.Graph("torch")
    for name, module in model.named_modules():
        if name and next(module.children(), None) is None:
            shapes = [(key, list(parameter.shape)) for key, parameter in module.named_parameters()]
            sizes = [parameter.numel() for parameter in module.parameters()]
            graph.add_node(id=name, name=name, class_name=str(module), parameters=shapes, num_parameters=sizes)
    return graph
