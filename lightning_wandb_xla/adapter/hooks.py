"""Connects a Trainer's and a Fabric's stages to our sessions. A job that has neither our logger nor our callback passes
straight through every function here.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

from lightning_wandb_xla.metrics.recorder import Recorder
from lightning_wandb_xla.metrics.watch import Watch
from lightning_wandb_xla.ranks import binding, cores
from lightning_wandb_xla.run import resume, sharing, stages
from lightning_wandb_xla.upstream import lightning


class Logger:
    """What we need of our logger."""

    _recorder: Recorder
    _watches: list[Watch]


class _Unsynced(threading.local):
    #: While the Trainer logs a row: the calling core's own part in each synced metric.
    values: dict[str, Any] = {}


unsynced = _Unsynced()


def install() -> None:
    lightning.around_trainer_stage(_trainer_stage)
    lightning.around_fabric_launch(_fabric_launch)
    lightning.when_ranks_are_known(lambda trainer: _join(trainer.loggers, trainer.strategy, tell_all_hosts=True))
    lightning.around_log_metrics(_log_metrics)
    lightning.after_checkpoint_is_built(_record_run)


def ours(candidates: Iterable[Any]) -> list[Any]:
    return [candidate for candidate in candidates if isinstance(candidate, Logger)]


def recorders(candidates: Iterable[Any]) -> list[Recorder]:
    return list(dict.fromkeys(logger._recorder for logger in ours(candidates)))


def _trainer_stage(original: Any, trainer: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (sessions := recorders(trainer.loggers)):
        return original(trainer, function, *args, **kwargs)
    with stages.in_launcher(sessions, lightning.launcher_kind(trainer.strategy), trains=trainer.state.fn == "fit"):
        return original(trainer, functools.partial(_trainer_core, trainer, function), *args, **kwargs)


def _trainer_core(trainer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with stages.in_core(recorders(trainer.loggers)):
        return function(*args, **kwargs)


def _fabric_launch(original: Any, fabric: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (sessions := recorders([*fabric.loggers, *args, *kwargs.values()])):
        return original(fabric, function, *args, **kwargs)
    with stages.in_launcher(sessions, lightning.launcher_kind(fabric.strategy), trains=True):
        return original(fabric, functools.partial(_fabric_core, fabric, function), *args, **kwargs)


def _fabric_core(fabric: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    candidates = [*fabric.loggers, *args, *kwargs.values()]
    with stages.in_core(recorders(candidates)):
        _join(candidates, fabric.strategy, tell_all_hosts=False)
        return function(*args, **kwargs)


def _join(candidates: Iterable[Any], strategy: Any, tell_all_hosts: bool) -> None:
    for recorder in recorders(candidates):
        binding.bind()
        core = cores.strategy_core(strategy)
        stages.take_seat(recorder, core)
        if recorder.per_core:
            lightning.keep_unsynced_values()
        if core.world != 1:  # even if the run has been finished, which the other ranks may not know
            writers_host = sharing.exchange(recorder, core, tell_all_hosts or recorder.per_core)
            if (
                recorder.per_core
                and not recorder.finished
                and core.local == 0
                and writers_host not in (None, core.host)
            ):
                recorder.open_companion(core.host)


def _log_metrics(original: Any, connector: Any, metrics: dict[str, Any], step: int | None = None) -> None:
    loggers = connector.trainer.loggers
    if not metrics or not (mine := ours(loggers)):
        return original(connector, metrics, step)
    if any(logger._recorder.per_core for logger in mine):
        unsynced.values = {name: value for name, value in lightning.unsynced_values(connector) if name in metrics}
        unsynced.values.pop("step", None)
    try:
        # Any other logger, and a subclass with a `log_metrics` of its own, expects numbers, and expects them now.
        if len(mine) == len(loggers) and all(map(_takes_tensors, mine)):
            return lightning.log_tensors(connector, metrics, step)
        return original(connector, metrics, step)
    finally:
        unsynced.values = {}


def _takes_tensors(logger: Any) -> bool:
    return logger.log_metrics.__module__ == f"{__package__}.logger" and logger._recorder.defers()


def _record_run(trainer: Any, checkpoint: dict[str, Any]) -> None:
    for recorder in recorders(trainer.loggers)[:1]:
        if (handle := recorder.identity(wait=False)) is not None and handle.service is not None:
            checkpoint[resume.KEY] = resume.entry(handle)
