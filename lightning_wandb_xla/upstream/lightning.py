"""Private names of Lightning, and our patches to it. Each applies to both of its packagings, where imported."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_wandb_xla.upstream.patching import patch

_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_CONNECTORS = "trainer.connectors"

Replacement = Callable[..., Any]


def _patch(packages: tuple[str, ...], module: str, path: str, replacement: Replacement, without: str) -> None:
    for package in packages:
        patch(f"{package}.{module}", path, replacement, without)


# Rank


def process_rank() -> Any:
    return getattr(rank_zero_only, "rank", 0)


class _Deaf:
    def __setattr__(self, name: str, value: object) -> None:
        pass


def pin_rank(rank: object) -> None:
    """Set ``rank_zero_only.rank``, and keep the XLA strategies' threads from writing over it.

    That write is their modules' only use of the name.
    """
    for package in _TRAINERS + _FABRICS:
        for name in ("xla", "xla_fsdp"):
            if module := sys.modules.get(f"{package}.strategies.{name}"):
                module.rank_zero_only = _Deaf()  # type: ignore[attr-defined]
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


def report_from_first_core(local_rank: Callable[[], int | None]) -> None:
    """Make the XLA launchers hand back the results of the host's first core, from its own copy of the Trainer.

    They ask the strategy that they were built with, which never ran: it says local rank 0 on every core, and holds
    the untrained model.
    """

    def rank(original: Any, strategy: Any) -> int:
        known = local_rank()
        return original(strategy) if known is None else known

    def collect(original: Any, launcher: Any, trainer: Any, results: Any) -> Any:
        return None if local_rank() else original(trainer.strategy.launcher, trainer, results)

    without = "the launcher may get another core's results, or untrained weights"
    _patch(_TRAINERS + _FABRICS, "strategies.xla", "XLAStrategy.local_rank", rank, without)
    _patch(_FABRICS, "strategies.xla_fsdp", "XLAFSDPStrategy.local_rank", rank, without)
    _patch(_TRAINERS, "strategies.launchers.xla", "_XLALauncher._collect_rank_zero_results", collect, without)


# Stages. No public hook runs in the launcher before workers start, or in a worker that fails.


def around_trainer_stage(replacement: Replacement) -> None:
    """``replacement(original, trainer, function, *args)``, in the launcher. Each core runs ``function(*args)``."""
    _patch(_TRAINERS, "trainer.call", "_call_and_handle_interrupt", replacement, "a caught failure goes unrecorded")


def around_fabric_launch(replacement: Replacement) -> None:
    """``replacement(original, fabric, function, *args)``, in the launcher. Each core runs ``function(*args)``."""
    _patch(_FABRICS, "fabric", "Fabric._wrap_and_launch", replacement, "a caught failure goes unrecorded")


def when_ranks_are_known(hook: Callable[[Any], None]) -> None:
    """Call ``hook(trainer)`` on each core, before ``prepare_data`` and every ``setup``."""

    def prepare_data(original: Any, connector: Any) -> None:
        hook(connector.trainer)
        original(connector)

    without = "ranks on other hosts do not learn the run's id"
    _patch(_TRAINERS, f"{_CONNECTORS}.data_connector", "_DataConnector.prepare_data", prepare_data, without)


def launcher_kind(strategy: Any) -> str | None:
    """``"xla"`` or ``"spawn"`` if this process only starts the cores; None if it is one of them."""
    names = {cls.__name__ for cls in type(strategy.launcher).__mro__}
    return "xla" if "_XLALauncher" in names else "spawn" if "_MultiProcessingLauncher" in names else None


def is_early_exit(error: BaseException) -> bool:
    return type(error).__name__ == "_TunerExitException"


def unwrapped(model: Any) -> Any:
    """The user's own module, if Fabric has wrapped it. Its parameters have the names that the user knows."""
    return model.module if type(model).__name__ == "_FabricModule" else model


def trainer_of(model: Any) -> Any:
    return getattr(model, "_trainer", None)


def checkpoint_settings(callback: Any) -> dict[str, Any]:
    names = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only", "_every_n_train_steps")
    return {name: getattr(callback, name) for name in names if hasattr(callback, name)}


def after_checkpoint_is_built(hook: Callable[[Any, dict[str, Any]], None]) -> None:
    """Call ``hook(trainer, checkpoint)``. ``on_save_checkpoint`` is skipped under ``save_weights_only``."""

    def dump(original: Any, connector: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = original(connector, *args, **kwargs)
        hook(connector.trainer, checkpoint)
        return checkpoint

    module = f"{_CONNECTORS}.checkpoint_connector"
    _patch(_TRAINERS, module, "_CheckpointConnector.dump_checkpoint", dump, "checkpoints do not record their run")


# Metrics


def logging_step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def around_log_metrics(replacement: Replacement) -> None:
    """``replacement(original, connector, metrics, step)``. The original calls ``.item()`` on every value first."""
    module = f"{_CONNECTORS}.logger_connector.logger_connector"
    _patch(_TRAINERS, module, "_LoggerConnector.log_metrics", replacement, "each metric is read on its own")


def log_tensors(connector: Any, metrics: dict[str, Any], step: Any) -> None:
    """What ``_LoggerConnector.log_metrics`` does, less the reads."""
    trainer = connector.trainer
    connector._logged_metrics.update(metrics)
    metrics = dict(metrics)
    if step is None:
        step = metrics.pop("step", None)
    if step is None:
        metrics.setdefault("epoch", trainer.current_epoch)
        step = logging_step(trainer)
    for logger in trainer.loggers:
        logger.log_metrics(metrics=metrics, step=step)
        logger.save()


def keep_unsynced_values() -> None:
    """Keep what ``self.log(sync_dist=True)`` was given. Lightning stores only the result of the reduction."""

    def update(original: Any, results: Any, key: str, value: Any, *args: Any) -> None:
        original(results, key, value, *args)
        metric = results[key]
        if metric.is_tensor and metric.meta.on_step and metric.meta.sync.should:
            metric._unsynced = value

    module = f"{_CONNECTORS}.logger_connector.result"
    _patch(_TRAINERS, module, "_ResultCollection.update_metrics", update, "per_core shows synced values")


def unsynced_values(connector: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """This core's own part in each metric that is being logged with ``sync_dist=True``."""
    results, on_step = connector.trainer._results, connector._first_loop_iter is not None
    for _, metric in results.valid_items() if results else ():
        meta = metric.meta
        if metric.is_tensor and meta.sync.should and meta.logger and (meta.on_step if on_step else meta.on_epoch):
            name = results._forked_name(metric, on_step)[1]
            if on_step and hasattr(metric, "_unsynced"):
                yield name, metric._unsynced
            elif not on_step:
                yield name, metric.value / metric.cumulated_batch_size if meta.is_mean_reduction else metric.value


def undecorated(method: Any) -> Callable[..., Any]:
    """A ``@rank_zero_only`` method, for a process whose rank variable says non-zero though it is its own job."""
    return method.__wrapped__


def forget_device_count() -> None:
    """For the emulator. Lightning counts TPU cores once."""
    for package in _FABRICS:
        if module := sys.modules.get(f"{package}.accelerators.xla"):
            module.XLAAccelerator.auto_device_count.cache_clear()
            module.XLAAccelerator.is_available.cache_clear()
