"""What Fabric has no hook for: its launch, our entry in its checkpoints, and the models given to ``setup_module``."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor, nn

from lightning_wandb_xla.adapter import resume, trainer
from lightning_wandb_xla.adapter.trainer import patches
from lightning_wandb_xla.rank import strategy_rank
from lightning_wandb_xla.session.holder import sessions_of
from lightning_wandb_xla.session.join import join, start_work
from lightning_wandb_xla.util.patch import FABRICS

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class _Thread(threading.local):
    #: The arguments of the function that this rank is running. They may hold our logger.
    arguments: tuple[object, ...] = ()


_thread = _Thread()


def _candidates(fabric: "Fabric") -> list[object]:
    return [*fabric.loggers, *_thread.arguments]


@patches.wrap(FABRICS, "fabric:Fabric._wrap_and_launch", why="Fabric has no hook for a launch or its failure.")
def _launch(
    original: Callable[..., object], fabric: "Fabric", function: Callable[..., object], *args: object, **kwargs: object
) -> object:
    candidates = [*fabric.loggers, *args, *kwargs.values()]
    if not trainer.our_loggers(candidates):
        return original(fabric, function, *args, **kwargs)
    with trainer.launch(candidates, fabric.strategy, trains=True):
        return original(fabric, functools.partial(_run_rank, fabric, function), *args, **kwargs)


def _run_rank(fabric: "Fabric", function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    outer, _thread.arguments = _thread.arguments, (*args, *kwargs.values())
    try:
        sessions = sessions_of(_candidates(fabric))
        with trainer.as_rank(sessions):
            trainer.join_as_rank(sessions, fabric.strategy)
            return function(*args, **kwargs)
    finally:
        _thread.arguments = outer


def after_setup(fabric: "Fabric", module: nn.Module) -> None:
    """Join the run, since with one device there may be no ``launch``, and watch the model if that was asked for."""
    sessions = sessions_of(fabric.loggers)
    trainer.defer_reads(sessions)
    if fabric.world_size == 1:
        join(sessions, strategy_rank(fabric.strategy))
    else:  # `launch()` has joined already. But without a function it has also ended its stage.
        for session in sessions:
            session.enter()
            start_work(session)
    for logger in trainer.our_loggers(_candidates(fabric)):
        if logger._watch_model:
            logger._session.watches().add_on_every_rank(module, logger._watch_model, logger._watch_log_freq)


@patches.wrap(FABRICS, "fabric:Fabric.setup_module", why="Unlike setup, it tells no callback of the model.")
def _setup_module(original: Callable[..., nn.Module], fabric: "Fabric", *args: object, **kwargs: object) -> nn.Module:
    module = original(fabric, *args, **kwargs)
    after_setup(fabric, module)
    return module


@patches.wrap(FABRICS, "fabric:Fabric.save", why="No hook lets a checkpoint name its run.")
def _save(original: Callable[..., None], fabric: "Fabric", path: object, state: object, filter: object = None) -> None:
    entry = resume.entry(sessions_of(_candidates(fabric)))
    if entry and isinstance(state, dict) and not _is_state_dict(state):
        state = {**state, **entry}
    original(fabric, path, state, filter)


def _is_state_dict(state: dict[object, object]) -> bool:
    """Whether it is a module's own, which would no longer load with ``strict=True`` if it had a key of ours."""
    is_weight = (isinstance(value, Tensor) or str(key).endswith("_extra_state") for key, value in state.items())
    return hasattr(state, "_metadata") or all(is_weight)


@patches.wrap(
    FABRICS, "fabric:Fabric.load", why="It would return our entry to the script, which may take it for a fault."
)
def _load(original: Callable[..., object], fabric: "Fabric", *args: object, **kwargs: object) -> object:
    rest = original(fabric, *args, **kwargs)
    if sessions_of(_candidates(fabric)) and isinstance(rest, dict):
        rest.pop(resume.KEY, None)
    return rest
