"""Logs histograms of a model's gradients and parameters.

On XLA the statistics are a small graph of their own, run after the step's sync on values that are already computed. So
it holds no collective, and the training graph is not compiled again. If every core watches, every core runs it; if not,
the writer only copies computed values to the host. A fault in here never ends training.
"""

import functools
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import wandb
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_wandb_xla.metrics import histogram, steps
from lightning_wandb_xla.metrics.deferred import Glance
from lightning_wandb_xla.ranks import cores, ownership
from lightning_wandb_xla.run.link import Link
from lightning_wandb_xla.run.rows import STEP, Row
from lightning_wandb_xla.upstream import lightning, torch, xla

if TYPE_CHECKING:
    from lightning_wandb_xla.metrics.recorder import Recorder

KINDS = {"gradients": ("gradients",), "parameters": ("parameters",), "all": ("gradients", "parameters"), None: ()}

_Sampled = tuple[str, str, Glance]  # with its kind and its name
_LOCAL = ("core", "_axis", "_steps", "_sample", "_data")
_GONE = (
    "values that are cleared or changed between the optimizer's step and the next sync, unless every core calls it:"
    " keeping them would change this core's graph alone. Call watch() on every core, or before the launch"
)


def check(log: str | None, log_freq: int) -> None:
    if log not in KINDS:
        raise ValueError(f"Cannot watch {log!r}. Use 'gradients', 'parameters', 'all' or None.")
    if not isinstance(log_freq, int) or log_freq < 1:
        raise ValueError(f"The watch frequency counts optimizer steps, so it must be 1 or more, not {log_freq!r}.")


def add(
    watches: list["Watch"], recorder: "Recorder", model: nn.Module, log: str | None, log_freq: int, log_graph: bool
) -> "Watch":
    """Watch a model, or change how it is watched. ``watches`` keeps the result alive, and may carry it to a worker."""
    check(log, log_freq)
    if not isinstance(model, nn.Module):
        raise TypeError(f"watch() takes a torch.nn.Module, not {type(model).__name__}.")
    trainer, model = lightning.trainer_of(model), lightning.unwrapped(model)
    ownership.claim(model)
    mine = of_this_core(recorder)
    index = max((watch.index + 1 for watch in mine), default=0)
    for earlier in (watch for watch in mine if watch.model is model):
        index = earlier.index
        earlier.stop()
        if earlier in watches:
            watches.remove(earlier)
    watches.append(watch := Watch(recorder, model, log, log_freq, log_graph, index))
    watch.follow(trainer)
    return watch


def of_this_core(recorder: "Recorder") -> list["Watch"]:
    """In a worker the logger and the recorder have a list each, and PJRT threads share the recorder."""
    core, found = cores.thread_core(), (one for one in steps.listeners() if isinstance(one, Watch))
    return [watch for watch in found if watch.recorder is recorder and watch.core in (None, core)]


class Watch:
    """Pickles with its model, and listens again wherever it arrives."""

    def __init__(
        self, recorder: "Recorder", model: nn.Module, log: str | None, log_freq: int, log_graph: bool, index: int
    ) -> None:
        self.recorder, self.model, self.index = recorder, model, index
        self._kinds, self._freq, self._log_graph = KINDS[log], log_freq, log_graph
        core = recorder.core()
        #: Whether every core watches. None: we will know after the first step.
        self.everywhere: bool | None = True if core is None or core.world == 1 else None
        if core is not None:
            recorder.board.post(f"watch-{index}-{core.ordinal}")
        self._listen()

    def _listen(self) -> None:
        self.core = cores.thread_core()
        #: Gives the x-axis. Without it, our values join the next row that is logged.
        self._axis: Callable[[], int] | None = None
        self._steps: weakref.WeakKeyDictionary[Optimizer, int | None] = weakref.WeakKeyDictionary()
        self._sample: list[_Sampled] = []  # this step's gradients on XLA
        self._data: dict[str, Any] = {}  # their statistics elsewhere
        steps.listen(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _LOCAL}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._listen()

    def follow(self, trainer: Any) -> None:
        """Plot against this Trainer's step."""
        if trainer is not None:
            self._axis = functools.partial(lightning.logging_step, weakref.proxy(trainer))

    def stop(self) -> None:
        self._kinds = ()

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        if optimizer not in self._steps:
            ours = not _ids(optimizer).isdisjoint(map(id, self.model.parameters()))
            self._steps[optimizer] = 0 if ours else None
            if ours:
                ownership.claim(self.model)
        count = self._steps[optimizer]
        if count is None or (count + 1) % self._freq or "gradients" not in self._kinds or self.recorder.finished:
            return None
        return functools.partial(self._safely, self._take_gradients, optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        count = self._steps.get(optimizer)
        if count is None or self.recorder.finished:
            return
        self._steps[optimizer] = count + 1
        if count == 0:
            self._safely(self._begin)
        if (count + 1) % self._freq == 0 and self._kinds:
            self._safely(self._log)

    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as error:
            self._cannot("fault", f"this step's values, because of {error!r}")
            return None

    def _cannot(self, cause: str, what: str) -> None:
        if self.recorder.writer() is not None:
            self.recorder.once(f"watch {cause}", f"watch() cannot see {what}.")

    def _on_xla(self) -> bool:
        return any(xla.holds(parameter) for parameter in self.model.parameters())

    def _begin(self) -> None:
        if self.everywhere is None and self._on_xla():
            xla.after_next_sync(lambda: self._safely(self._call_the_roll))
        if self._log_graph and (link := self.recorder.writer()) is not None and link.live:
            self._log_graph = False
            link.run.summary[f"graph_{self.index}"] = _graph(self.model)

    def _call_the_roll(self) -> None:
        """Once the first step's all-reduce has ended, every core that will call ``watch`` has done so."""
        xla.wait_for_device()
        present = self.recorder.board.read_all(f"watch-{self.index}-")
        self.everywhere = len(present) == xla.runtime().local_device_count()

    def _parameters(self) -> list[tuple[str, Tensor]]:
        prefix = f"graph_{self.index}" if self.index else ""
        visible: list[tuple[str, Tensor]] = []
        for name, parameter in self.model.named_parameters():
            if torch.is_sharded(parameter) or (xla.holds(parameter) and xla.runtime().is_spmd()):
                self._cannot("sharded", f"sharded parameters such as {name!r}: gathering them takes a collective")
            elif parameter.is_complex():
                self._cannot("complex", f"complex parameters such as {name!r}")
            elif parameter.numel():
                visible.append((prefix + name, parameter))
        return visible

    def _take_gradients(self, optimizer: Optimizer) -> None:
        """As the optimizer gets them: reduced across cores, unscaled and clipped."""
        ids = _ids(optimizer)
        found = [(name, p.grad) for name, p in self._parameters() if id(p) in ids and p.grad is not None]
        if self._on_xla():
            self._sample = [("gradients", name, Glance(grad, hold=bool(self.everywhere))) for name, grad in found]
        elif self.recorder.writer() is not None:
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            for name, grad in found:
                self._data.update(histogram.stats(grad if scale is None else grad / scale).as_row("gradients", name))

    def _log(self) -> None:
        sample, data, self._sample, self._data = self._sample, self._data, [], {}
        link = self.recorder.writer()
        data["_timestamp"] = time.time()
        if self._axis is not None:
            data[STEP] = self._axis()
        row = Row(data, kind="aside" if self._axis else "rider")
        parameters = self._parameters() if "parameters" in self._kinds else []
        if self._on_xla():
            sample += [("parameters", name, Glance(parameter, hold=False)) for name, parameter in parameters]
            measure = functools.partial(self._safely, self._measure, sample, row, link)
            self.recorder.after_sync(measure, shared=bool(self.everywhere))
        elif link is not None:
            for name, parameter in parameters:
                data.update(histogram.stats(parameter).as_row("parameters", name))
            self.recorder.outbox.put(functools.partial(link.history.add, row))

    def _measure(self, sample: list[_Sampled], row: Row, link: Link | None) -> Callable[[], None] | None:
        """After the step's sync. Returns the job that sends the row."""
        seen = {(kind, name): tensor for kind, name, glance in sample if (tensor := glance.computed()) is not None}
        if len(seen) < len(sample):
            self._cannot("gone", _GONE)
        if not seen or (link is None and not self.everywhere):
            return None
        names, results = list(seen), (_on_device if self.everywhere else _on_host)(list(seen.values()))
        if link is None:
            return None

        def send() -> None:
            for (kind, name), stats in zip(names, results(), strict=True):
                row.data.update(stats.as_row(kind, name))
            link.history.add(row)

        return send


def _on_device(tensors: list[Tensor]) -> Callable[[], list[histogram.Stats]]:
    from lightning_wandb_xla.metrics import histogram_xla

    result = histogram_xla.compute(tensors)
    xla.compute(result)
    return lambda: histogram_xla.decode(xla.read([result])[0])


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
