"""Private names on the way from ``self.log`` to Lightning's loggers and its progress bar."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from lightning_wandb_xla.upstream import patches, python


def connector_of(trainer: Any) -> Any:
    return trainer._logger_connector


def logging_step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def take_row(connector: Any, metrics: dict[str, Any], step: Any) -> tuple[dict[str, Any], Any]:
    """What ``_LoggerConnector.log_metrics`` does before it calls the loggers, less the reads."""
    connector._logged_metrics.update(metrics)
    metrics = dict(metrics)
    if step is None:
        step = metrics.pop("step", None)
    if step is None:
        metrics.setdefault("epoch", connector.trainer.current_epoch)
        step = logging_step(connector.trainer)
    return metrics, step


def is_in_epoch(connector: Any) -> bool:
    return connector._first_loop_iter is not None


def is_called_by(bar: object) -> bool:
    frames = itertools.islice(python.stack(), 8)
    return any(frame.f_code.co_name == "get_metrics" and frame.f_locals.get("self") is bar for frame in frames)


def shown(connector: Any) -> dict[str, Any]:
    return connector._progress_bar_metrics


def keep_unsynced_values() -> None:
    """Keep what ``self.log(sync_dist=True)`` was given. Lightning stores only the result of the reduction."""

    def update(original: Any, results: Any, key: str, value: Any, *args: Any) -> None:
        original(results, key, value, *args)
        metric = results[key]
        if metric.is_tensor and metric.meta.on_step and metric.meta.sync.should:
            metric._unsynced = value

    patches.UNSYNCED.wrap(update)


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
