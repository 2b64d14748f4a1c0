"""Logs histograms of a model's gradients and parameters.

On XLA the statistics are a small graph of their own, run after the step's sync on values that are already computed. So
the training graph is not compiled again. If every core watches, every core runs it; if not, the writer only copies
computed values to the host. It holds no collective, except for three small ones over SPMD's shards. A fault in here
never ends training.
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

from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.metrics import histogram
from lightning_wandb_xla.metrics.deferred import Peek, Reading
from lightning_wandb_xla.metrics.recorder import Recorder
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores, ownership
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.rows import STEP, Row
from lightning_wandb_xla.upstream import lightning, lightning_metrics, torch, xla

KINDS = {"gradients": ("gradients",), "parameters": ("parameters",), "all": ("gradients", "parameters"), None: ()}

_Sampled = tuple[str, str, Peek]  # with its kind and its name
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

    folder: SharedFolder
    recorder: Recorder
    once: Once

    def core(self) -> cores.Core | None: ...

    def writer(self) -> Connection | None: ...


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
        self._sample: list[_Sampled] = []  # this step's gradients on XLA
        self._data: dict[str, Any] = {}  # their statistics elsewhere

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
        """As with master weights in float32: it has as many values as the model, whose gradients no other has used.

        So has the optimizer of any model of the same size, such as a sibling thread's copy.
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
        if (self._steps.get(optimizer, 0) + 1) % self._freq or "gradients" not in self._kinds:
            return None
        return functools.partial(self._safely, self._take_gradients, optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self._steps[optimizer] = count = self._steps.get(optimizer, 0) + 1
        self.has_stepped = True
        if count == 1:
            self._safely(self._begin)
        if count % self._freq == 0 and self._kinds:
            self._safely(self._log)

    # The statistics

    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as error:
            self._cannot("fault", f"this step's values, because of {error!r}")
            return None

    def _cannot(self, cause: str, what: str) -> None:
        if self._context.writer() is not None:
            self._context.once(f"watch {cause}", f"watch() cannot see {what}.")

    def _named(self) -> list[tuple[str, nn.Parameter]]:
        return [] if (model := self.model) is None else list(model.named_parameters())

    def _on_xla(self) -> bool:
        return any(xla.holds(parameter) for _, parameter in self._named())

    def _begin(self) -> None:
        if self._everywhere is None and self._on_xla() and cores.thread_core():  # no other kind shares a folder
            xla.after_next_sync(self._call_the_roll)
        if self._log_graph and (connection := self._context.writer()) is not None and connection.is_live:
            self._log_graph = False
            connection.run.summary[f"graph_{self.index}"] = _graph(self.model or nn.Module())

    def _call_the_roll(self) -> None:
        """Once the first step's all-reduce has ended, every core that will call ``watch`` has done so."""
        xla.wait_for_device()
        present = self._context.folder.read_all(f"watch-{self.index}-")
        self._everywhere = len(present) == xla.runtime().local_device_count()

    def _parameters(self) -> list[tuple[str, Tensor]]:
        prefix = f"graph_{self.index}" if self.index else ""
        visible: list[tuple[str, Tensor]] = []
        for name, parameter in self._named():
            if torch.is_sharded(parameter):
                self._cannot("sharded", f"sharded parameters such as {name!r}: gathering them takes a collective")
            elif xla.holds(parameter) and xla.is_spmd() and not self._everywhere:
                self._cannot("spmd", _SPMD)
            elif parameter.is_complex():
                self._cannot("complex", f"complex parameters such as {name!r}")
            elif parameter.numel():
                visible.append((prefix + name, parameter))
        return visible

    def _take_gradients(self, optimizer: Optimizer) -> None:
        """As the optimizer gets them: reduced across cores, unscaled and clipped."""
        ids, copies = _ids(optimizer), not self._holds[optimizer]
        found = [(name, p.grad) for name, p in self._parameters() if (copies or id(p) in ids) and p.grad is not None]
        if self._on_xla():
            self._sample = [("gradients", name, Peek(grad, hold=bool(self._everywhere))) for name, grad in found]
        elif self._context.writer() is not None:
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            self._data = _as_row("gradients", [(name, grad if scale is None else grad / scale) for name, grad in found])

    def _log(self) -> None:
        sample, data, self._sample, self._data = self._sample, self._data, [], {}
        sink, recorder, trainer = self._context.writer(), self._context.recorder, self._trainer()
        data["_timestamp"] = time.time()
        if trainer is not None:
            data[STEP] = lightning_metrics.logging_step(trainer)
        row = Row(data, kind="rider" if trainer is None else "aside")
        parameters = self._parameters() if "parameters" in self._kinds else []
        if self._on_xla():
            sample += [("parameters", name, Peek(parameter, hold=False)) for name, parameter in parameters]
            measure = functools.partial(self._measure, sample, row, sink)
            recorder.after_sync(measure, sends=sink is not None, is_shared=bool(self._everywhere))
        elif sink is not None:
            data.update(_as_row("parameters", parameters))
            recorder.after_rows(functools.partial(sink.add, row), rows=1)

    def _measure(self, sample: list[_Sampled], row: Row, sink: Connection | None) -> Callable[[], None] | None:
        """After the step's sync. Returns the job that sends the row."""
        seen = {(kind, name): tensor for kind, name, peek in sample if (tensor := peek.computed()) is not None}
        if len(seen) < len(sample):
            self._cannot("gone", _GONE)
        if not seen or (sink is None and not self._everywhere):
            return None
        names, tensors = list(seen), list(seen.values())
        xla.raise_device_error(tensors[0])  # the step's own error is the user's, and no fault of ours
        results = self._safely(_on_device if self._everywhere else _on_host, tensors)
        if sink is None or results is None:
            return None

        def send() -> None:
            for (kind, name), stats in zip(names, results(), strict=True):
                row.data.update(stats.as_row(kind, name))
            sink.add(row)

        return send


def _as_row(kind: str, named: list[tuple[str, Tensor]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for (name, _), stats in zip(named, histogram.stats_of_all([tensor for _, tensor in named]), strict=True):
        row.update(stats.as_row(kind, name))
    return row


def _on_device(tensors: list[Tensor]) -> Callable[[], list[histogram.Stats]]:
    from lightning_wandb_xla.metrics import histogram_xla

    result = histogram_xla.compute(tensors)
    xla.compute([result])
    reading = Reading([result], will_read=True)
    reading.hand_over()
    return lambda: histogram_xla.decode(reading.read()[0])


def _on_host(tensors: list[Tensor]) -> Callable[[], list[histogram.Stats]]:
    """One tensor at a time, to bound the host's memory, and at once, since the next step reuses their buffers."""
    results = [histogram.stats(xla.read([tensor])[0]) for tensor in tensors]
    return lambda: results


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
