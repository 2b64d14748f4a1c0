"""Connects a Trainer's and a Fabric's stages to our sessions. A job that has neither our logger nor our callback passes
straight through every function here.
"""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from lightning_wandb_xla.adapter import fabric as fabric_hooks
from lightning_wandb_xla.adapter import reads
from lightning_wandb_xla.adapter.holder import ours, sessions
from lightning_wandb_xla.ranks import binding, cores
from lightning_wandb_xla.run import resume
from lightning_wandb_xla.session import in_core, in_launcher, is_any_alive, note_sigterm
from lightning_wandb_xla.upstream import lightning, patches


def install() -> None:
    """Patch Lightning's stages and checkpoints, for as long as a logger lives."""
    if is_any_alive():
        patches.TRAINER_STAGE.wrap(_trainer_stage)
        patches.FABRIC_LAUNCH.wrap(_fabric_launch)
        patches.RANKS_KNOWN.wrap(_prepare_data)
        patches.CHECKPOINT.wrap(_dump_checkpoint)
        if lightning.is_constructing_fabric():
            fabric_hooks.install()


def _launching(candidates: list[Any], strategy: Any, trains: bool) -> Any:
    for logger in ours(candidates):
        logger._follow_arguments()
    connects = hasattr(strategy, "process_group_backend")
    return in_launcher(sessions(candidates), lightning.launcher_kind(strategy), trains, connects)


def _trainer_stage(original: Any, trainer: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not ours(trainer.loggers):
        return original(trainer, function, *args, **kwargs)
    with _launching(trainer.loggers, trainer.strategy, trains=trainer.state.fn == "fit"):
        return original(trainer, functools.partial(_trainer_core, trainer, function), *args, **kwargs)


def _trainer_core(trainer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with in_core(sessions(trainer.loggers)), reads.settled(trainer):
        return function(*args, **kwargs)


def _prepare_data(original: Any, connector: Any) -> None:
    """Join the run. This runs on each core, once its rank is known and before every ``setup``."""
    trainer = connector.trainer
    _join(trainer.loggers, trainer.strategy)
    reads.install_for_bar(trainer)
    if ours(trainer.loggers) and (trainer.world_size > 1 or "SLURM_JOB_ID" in os.environ):
        patches.SIGTERM_NOTICE.wrap(_on_preemption)
        patches.REQUEUE.wrap(_on_preemption)
    for logger in ours(trainer.loggers) if trainer.state.fn == "fit" else ():
        logger._follow_trainer(trainer)
    original(connector)


def _on_preemption(original: Any, connector: Any, *args: Any) -> None:
    if ours(connector.trainer.loggers):
        note_sigterm()
    original(connector, *args)


def _fabric_launch(original: Any, fabric: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not ours(candidates := [*fabric.loggers, *args, *kwargs.values()]):
        return original(fabric, function, *args, **kwargs)
    with _launching(candidates, fabric.strategy, trains=True):
        return original(fabric, functools.partial(_fabric_core, fabric, function), *args, **kwargs)


def _fabric_core(fabric: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    candidates = [*fabric.loggers, *args, *kwargs.values()]
    with in_core(sessions(candidates)), reads.settled(), fabric_hooks.launched_with(candidates):
        _join(candidates, fabric.strategy)
        return function(*args, **kwargs)


def _join(candidates: Iterable[Any], strategy: Any) -> None:
    for session in sessions(candidates):
        binding.bind()
        reads.install(session)
        session.join(cores.strategy_core(strategy))


def _dump_checkpoint(original: Any, connector: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    checkpoint = original(connector, *args, **kwargs)
    checkpoint.update(resume.entry(session.handle() for session in sessions(connector.trainer.loggers)))
    return checkpoint
