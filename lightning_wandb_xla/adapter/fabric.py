"""What Fabric has no hook for: its launch, our entry in its checkpoints, and the models given to ``setup_module``."""

import collections
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn

from lightning_wandb_xla.adapter import resume, trainer
from lightning_wandb_xla.adapter.trainer import patches
from lightning_wandb_xla.rank import strategy_rank
from lightning_wandb_xla.session.holder import sessions_of
from lightning_wandb_xla.session.join import join, start_work
from lightning_wandb_xla.util.patch import FABRICS, Patches

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class _Thread(threading.local):
    #: The arguments of the function that this rank is running. They may hold our logger.
    arguments: tuple[object, ...] = ()
    #: What names the run in the checkpoint that this rank is saving.
    entry: dict[str, object] = {}


_thread = _Thread()
_saving_patches = Patches()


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
    for logger in trainer.our_loggers(fabric.loggers):
        logger._prepare_stage()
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
def _save(original: Callable[..., None], fabric: "Fabric", *args: object, **kwargs: object) -> None:
    _thread.entry = resume.entry(sessions_of(_candidates(fabric)), resume.AS_ATTRIBUTE)
    try:
        with _saving_patches.applied():
            original(fabric, *args, **kwargs)
    finally:
        _thread.entry = {}


@_saving_patches.wrap("torch", ":save", why="Each of Fabric's strategies builds the saved dict anew.")
def _save_with_entry(original: Callable[..., None], obj: object, *args: object, **kwargs: object) -> None:
    """Give the dict an attribute, which survives ``weights_only=True`` as a state dict's ``_metadata`` does."""
    if _thread.entry and type(obj) is dict:
        obj = collections.OrderedDict(obj)
        vars(obj).update(_thread.entry)
    original(obj, *args, **kwargs)


@patches.wrap(FABRICS, "fabric:Fabric.load", why="In a file from release 0.3.0, our entry is one of the keys.")
def _load(original: Callable[..., object], fabric: "Fabric", *args: object, **kwargs: object) -> object:
    rest = original(fabric, *args, **kwargs)
    if sessions_of(_candidates(fabric)) and isinstance(rest, dict):
        rest.pop(resume.KEY, None)
    return rest
