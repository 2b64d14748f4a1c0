"""Private names on the way from ``self.log`` to Lightning's loggers and its progress bar."""

import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from lightning_wandb_xla.upstream import patches, places, python

_STEP_KEY = "trainer/global_step"
_FIRST_MARK = -(1 << 80)
#: Where ``self.log`` was first given each name.
_lines: dict[str, str | None] = {}


def connector_of(trainer: Any) -> Any:
    return trainer._logger_connector


def logging_step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def step_key() -> str:
    """Return the key under which the stock logger puts the step: the run's x-axis."""
    for package in patches.TRAINERS:
        if stock := getattr(sys.modules.get(f"{package}.loggers.wandb"), "WandbLogger", None):
            return _step_key_of(stock, stock.log_metrics)
    return _STEP_KEY


@functools.cache
def _step_key_of(stock: Any, log_metrics: Any) -> str:
    """Have it log an empty row, as if on rank 0."""
    try:
        rows, method = list[dict[str, Any]](), inspect.unwrap(log_metrics)
        names = {**method.__globals__, "rank_zero_only": types.SimpleNamespace(rank=0)}
        logger: Any = object.__new__(type("Probe", (stock,), {"experiment": types.SimpleNamespace(log=rows.append)}))
        logger._prefix, logger._wandb_init = "", {}
        types.FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)(logger, {}, 0)
        ((key,),) = rows
        return key
    except Exception:  # a test's mock, or a release that works otherwise
        return _STEP_KEY


class _WithLoggers:
    """A Trainer that has other loggers."""

    def __init__(self, trainer: Any, loggers: list[Any]) -> None:
        self._trainer, self.loggers = trainer, loggers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def take_row(log_metrics: Any, connector: Any, metrics: dict[str, Any], step: Any) -> tuple[dict[str, Any], Any]:
    """Return the row and the step that ``_LoggerConnector.log_metrics`` gives the loggers, with no XLA tensor read.

    Lightning itself makes them, from numbers that stand for the tensors.
    """
    marks = {key: _FIRST_MARK + i for i, (key, value) in enumerate(metrics.items()) if getattr(value, "is_xla", False)}
    calls, trainer = [], connector.trainer
    listener = types.SimpleNamespace(log_metrics=lambda metrics, step: calls.append((metrics, step)), save=lambda: None)
    connector.trainer = _WithLoggers(trainer, [listener])
    try:
        log_metrics(connector, {**metrics, **marks}, step)
    finally:
        connector.trainer = trainer
        connector._logged_metrics.update({key: metrics[key] for key in marks})
    tensors = {mark: metrics[key] for key, mark in marks.items()}

    def unmarked(value: Any) -> Any:
        return tensors.get(value, value) if type(value) is int else value

    ((row, step),) = calls
    return {key: unmarked(value) for key, value in row.items()}, unmarked(step)


def is_in_epoch(connector: Any) -> bool:
    return connector._first_loop_iter is not None


def is_called_by(bar: object) -> bool:
    frames = itertools.islice(python.stack(), 8)
    return any(frame.f_code.co_name == "get_metrics" and frame.f_locals.get("self") is bar for frame in frames)


def shown(connector: Any) -> dict[str, Any]:
    return connector._progress_bar_metrics


def keep_unsynced_values() -> None:
    """Keep what ``self.log(sync_dist=True)`` was given, and each line. Lightning stores only the reduced value."""

    def update(original: Any, results: Any, key: str, value: Any, *args: Any) -> None:
        original(results, key, value, *args)
        metric = results[key]
        if metric.meta.name not in _lines:
            _lines[metric.meta.name] = places.own_place(places.stack_of(sys._getframe()))
        if metric.is_tensor and metric.meta.on_step and metric.meta.sync.should:
            metric._unsynced = value

    patches.UNSYNCED.wrap(update)


def line_that_logs(key: object) -> str | None:
    """Return the line of the ``self.log`` behind a row's key, to which Lightning may have added."""
    names = [name for name in list(_lines) if name in str(key)]
    return _lines[max(names, key=len)] if names else None


def unsynced_objects(connector: Any) -> list[str]:
    """Return the names of the torchmetrics objects that are logged for the epoch, and see no other core."""
    results = connector.trainer._results
    return [
        metric.meta.name
        for metric in (results or {}).values()
        if not metric.is_tensor
        and metric.meta.on_epoch
        and metric.value.sync_on_compute
        and not metric.value.distributed_available_fn()
    ]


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
