"""Follows the optimizer steps of one watched model, and logs a row at every so many.

Guaranteed: a fault in measuring never ends training, and no rank is left alone in a collective. Each rank answers a
roll call as it begins to watch, and the first that needs to know decides for all whether all have. A rank that is told
to stop goes on for as long as the others count on it.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_wandb_xla import loop
from lightning_wandb_xla.client import annotate
from lightning_wandb_xla.rank import in_process_group, thread_rank
from lightning_wandb_xla.session.plugins import load
from lightning_wandb_xla.util.torch import parameters_of
from lightning_wandb_xla.watch import xla_shards
from lightning_wandb_xla.watch.measure import LocalMeasurer
from lightning_wandb_xla.watch.measure_dtensor import DTensorMeasurer, is_dtensor

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_wandb_xla.client.run import Run
    from lightning_wandb_xla.session.session import Session

_UNUSED = (
    "watch() logged nothing for a model, since no torch optimizer that holds its parameters took a step. It cannot"
    " follow one that holds copies or a partition of the weights."
)
_UNHELD = "watch() cannot see the gradients of parameters such as {!r}, since no optimizer here holds them."


class Settings(NamedTuple):
    """What to watch of a model. Pickles hold the first five fields, by their order here."""

    kinds: tuple[str, ...]
    freq: int
    log_graph: bool
    #: Counts the logger's models.
    index: int  # type: ignore[assignment]  # it hides a method of tuple's
    #: Whether every XLA rank is known to watch. None if only a roll call can tell.
    everywhere: bool | None
    #: Whether ``watch_model`` has asked for it, and so on every host.
    is_from_option: bool = False


class Watcher(loop.LoopListener):
    """One rank's watch of one model. It keeps neither the model nor an optimizer alive."""

    survives_fork = True
    #: Whether it has been told to stop. It then logs nothing, though it may still take part in collectives.
    is_stopped = False
    #: What the roll call has shown. None until a measurer has needed to know.
    all_ranks_watch: bool | None = None
    #: The parameters that some optimizer has stepped. By name, since a move to another device may replace one.
    held_names: frozenset[str] = frozenset()
    _has_answered = False
    #: Whether the Trainer logged nothing at the last step of any optimizer.
    _was_muted = False
    #: Whether an optimizer has stepped that may train the model, if only through copies of its weights.
    _may_be_trained = False
    #: That of the step in progress, once it has measured the gradients.
    _measurer: LocalMeasurer | None = None

    def __init__(self, session: "Session", model: nn.Module, settings: Settings, source: object, number: int) -> None:
        """Make a watcher that does not listen yet.

        Args:
            session: That of the logger.
            model: What to watch.
            settings: How to watch it.
            source: The copy of the logger that brought it, or else the ``thread_rank`` that called ``watch``.
            number: How many watchers the rank had before. It pairs this one with those of the other ranks.
        """
        self.session, self.settings, self.source, self.rank = session, settings, source, thread_rank()
        self._model: Callable[[], nn.Module | None] = weakref.ref(model, self._forget_if_gone)
        if isinstance(model, nn.ParameterList | nn.ParameterDict):  # it has no layers to stand for it
            self._model = lambda: model
        #: The model may be a mere container of these, which the script has made within its call of ``watch``.
        self._layers: dict[str, weakref.ref[nn.Module]] = {}
        with contextlib.suppress(AttributeError):  # it is still being unpickled, so something else holds it
            for name, layer in model.named_modules():
                if name and layer._parameters:
                    self._layers[name] = weakref.ref(layer, self._forget_if_gone)
        self._thread = threading.current_thread()
        self._roll_call = f"watch {number} {settings[:2]}"
        #: Gives the x-axis. Without it, our values join the next row that is logged.
        self._trainer: Callable[[], Trainer | None] = lambda: None
        #: For each optimizer that has begun a step, the number of its next, or 0 if it cannot be the model's.
        self._next_step: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    @property
    def model(self) -> Any:
        """The model, or else a container of its layers that are left, or None once the script has dropped them all."""
        model = self._model()
        if model is None and self._has_layers():
            model = nn.Module()
            model._modules.update({name: layer() for name, layer in self._layers.items()})
        return model

    def _has_layers(self) -> bool:
        return any(layer() is not None for layer in reversed(self._layers.values()))  # the last is freed last

    def _forget_if_gone(self, _: object) -> None:
        if self._model() is None and not self._has_layers():
            loop.forget(self)

    def parameters(self) -> dict[str, Tensor]:
        """Return the model's parameters under the names that the user knows. A tied one appears once."""
        named = (self.model or nn.Module()).named_parameters()
        return {xla_shards.name_before_fsdp(name): parameter for name, parameter in named}

    def held_by(self, optimizer: Optimizer) -> dict[str, Tensor]:
        held = set(parameters_of(optimizer))
        return {name: parameter for name, parameter in self.parameters().items() if parameter in held}

    def has_xla_shards(self) -> bool:
        return bool(xla_shards.find_fsdp_shards(self.model or nn.Module()))

    def follow(self, trainer: "Trainer | None") -> None:
        """Plot against this Trainer's step."""
        if trainer:
            self._trainer = weakref.ref(trainer)

    # Beginning and stopping

    def start(self) -> None:
        """Follow optimizer steps if the logger is in use, and answer the roll call if there is a way to by now."""
        if self.session.is_active:
            loop.listen(self)
            if not self._has_answered and (self.rank or in_process_group()):
                self._has_answered = True
                self.session.job.note_did(self._roll_call)

    def stop(self) -> None:
        """Log no more rows, and stop listening unless other ranks may wait for this one in a collective."""
        self.is_stopped = True
        may_share_dtensors = self._has_answered and not self.rank and (self.all_ranks_watch or not self.held_names)
        if not may_share_dtensors and not (self.session.is_active and self.has_xla_shards()):
            loop.forget(self)

    def keep_settings(self, kinds: tuple[str, ...], freq: int) -> None:
        """Go on with a watch of XLA FSDP's shards as it was. If this rank alone changed it, the others would hang."""
        self.is_stopped = not kinds
        if kinds and (kinds, freq) != self.settings[:2]:
            self.session.warnings.warn_once(
                "watch again", "watch() keeps the first settings of a model under XLA's FSDP, which all cores share."
            )

    def take_roll_call(self) -> None:
        self.all_ranks_watch = self.session.job.all_ranks_did(self._roll_call)

    def note_that_a_rank_has_stopped(self) -> None:
        self.all_ranks_watch = False

    # The optimizer's steps

    def wants(self, optimizer: Optimizer) -> bool:
        # The Trainer logs nothing while the Tuner searches, and under `fast_dev_run`.
        self._was_muted = type(getattr(self._trainer(), "logger", None)).__name__ == "DummyLogger"
        if optimizer not in self._next_step:
            holds = bool(self.held_by(optimizer))
            if holds:
                claim(self.model)
            # A model that another thread watches is merely idle, unless it has gradients.
            self._may_be_trained |= self._thread in (threading.main_thread(), threading.current_thread())
            self._may_be_trained |= any(one.grad is not None for one in self.parameters().values())
            # Until the backward pass, FSDP2 may leave gathered parameters in the model. The end of the step will tell.
            self._next_step[optimizer] = holds or any(map(is_dtensor, parameters_of(optimizer)))
        return self._next_step[optimizer] > 0 and not self._was_muted

    def _kinds_due(self, optimizer: Optimizer) -> tuple[str, ...]:
        return () if self._next_step[optimizer] % self.settings.freq else self.settings.kinds

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        def measure_gradients() -> None:
            self._measurer = self._make_measurer(optimizer)
            self._measurer.report.run(self._measurer.measure, "gradients")

        self._measurer = None
        return measure_gradients if "gradients" in self._kinds_due(optimizer) else None

    def after_step(self, optimizer: Optimizer) -> None:
        kinds = self._kinds_due(optimizer)
        self._next_step[optimizer] += 1
        if not kinds and self._next_step[optimizer] > 2:  # the first step settles which ranks watch
            return
        measurer, self._measurer = self._measurer or self._make_measurer(optimizer), None
        if not measurer.held:  # its DTensors are another model's, or the step had no backward pass
            return
        self.held_names = self.held_names.union(measurer.held)
        report = measurer.report
        report.run(measurer.after_update)
        if "parameters" in kinds:
            report.run(measurer.measure, "parameters")
        if kinds:
            report.run(report.log, self._trainer(), optimizer)
        if report.client and self.settings.log_graph:
            self.settings = self.settings._replace(log_graph=False)
            report.client.try_call("log the model's graph", self._log_graph)
        if self.is_stopped:
            self.stop()

    def _make_measurer(self, optimizer: Optimizer) -> LocalMeasurer:
        """Call it after the backward pass, by when FSDP2 has put the sharded parameters back into the model."""
        for parameter in self.parameters().values():
            if parameter.is_xla:  # type: ignore[attr-defined]
                return load("watch.measure_xla:XlaMeasurer")(self, optimizer)
            if is_dtensor(parameter):
                return DTensorMeasurer(self, optimizer)
        return LocalMeasurer(self, optimizer)

    def _log_graph(self, run: "Run") -> None:
        """Log the model's layers and their parameters' shapes."""
        layers = [
            {
                "id": name,
                "name": name,
                "class_name": str(module),
                "parameters": [(key, list(parameter.shape)) for key, parameter in module.named_parameters()],
                "num_parameters": list(map(Tensor.numel, module.parameters())),
            }
            for name, module in self.model.named_modules()
            if name and not list(module.children())
        ]
        annotate.log_graph(run, f"graph_{self.settings.index}", layers)

    def warn_of_what_was_missed(self, stepped: set[int]) -> None:
        """Warn of what was trained unseen. ``stepped`` has the indices of the models whose steps were seen."""
        for name, parameter in self.parameters().items():
            if name in self.held_names or not parameter.requires_grad or not parameter.numel() or self._was_muted:
                continue
            if self.held_names and "gradients" in self.settings.kinds:
                self.session.warnings.warn_once("watch unheld", _UNHELD.format(name))
            is_step_unexplained = self._may_be_trained and not stepped
            if self.settings.index not in stepped and (is_step_unexplained or parameter.grad is not None):
                self.session.warnings.warn_once("watch unused", _UNUSED)


def claim(model: nn.Module | None) -> None:
    """Raise if a sibling PJRT thread uses this very model."""
    if thread_rank():
        load("xla.threads:claim")(model)
