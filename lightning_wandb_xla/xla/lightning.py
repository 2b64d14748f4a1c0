"""Takes Lightning's reads of logged tensors out of the step, for loggers and for the progress bar.

It acts only on XLA, and only where the job has our logger with ``defer_metrics``.
"""

import contextlib
import enum
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any

from torch import Tensor

from lightning_wandb_xla.adapter.holder import ours, sessions
from lightning_wandb_xla.metrics import recorder, relay, snapshot
from lightning_wandb_xla.metrics.bar import Bar
from lightning_wandb_xla.metrics.numbers import Numbers, can_wait
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.run.rows import PLAIN
from lightning_wandb_xla.session import Session
from lightning_wandb_xla.upstream import lightning_metrics, patches, xla, xla_tensors
from lightning_wandb_xla.upstream.torch import not_compiled


class _BarValues(enum.Enum):
    """What becomes of the progress bar's tensors, while Lightning gathers its metrics."""

    UNDECIDED = "they are read later if the job defers its reads"
    STAY_TENSORS = "we are about to take them"
    READ_NOW = "a caller other than the bar wants this step's values"


class _Thread(threading.local):
    #: While the Trainer logs a row: the calling core's own part in each synced metric.
    unsynced: Mapping[str, Any] = {}
    bar_values = _BarValues.UNDECIDED

    @contextlib.contextmanager
    def having(self, name: str, value: object) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)


thread = _Thread()
_once = Once()
_bars: weakref.WeakKeyDictionary[Any, Bar] = weakref.WeakKeyDictionary()


def install(session: Session) -> None:
    """Patch Lightning's logging, once this logger needs that: on XLA, or for each core's own values."""
    if session.plan.options.needs_own_values:
        lightning_metrics.keep_unsynced_values()
    if session.plan.options.needs_own_values or xla.runtime() is not None:
        patches.LOG_METRICS.wrap(_trainer_log)
        patches.FABRIC_LOG.wrap(_fabric_log)


def install_for_bar(trainer: Any) -> None:
    if _defers(trainer.loggers):
        patches.BAR_READ.wrap(_bar_read)
        patches.STEP_METRICS.wrap(_step_metrics)
        patches.BAR_METRICS.wrap(_bar_metrics)
        patches.BATCH_END.wrap(_batch_end)
        patches.EPOCH_END.wrap(_epoch_end)


@contextlib.contextmanager
def settled(trainer: Any = None) -> Iterator[None]:
    """Give the other loggers all their rows as a core's stage ends."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # the user's own error comes first
            relay.of_this_core().deliver(wait=True)
        raise
    else:
        relay.of_this_core().deliver(wait=True)
    finally:
        if trainer is not None:
            _bars.pop(lightning_metrics.connector_of(trainer), None)


def _defers(loggers: list[Any]) -> bool:
    found = sessions(loggers)
    return bool(found) and all(session.plan.options.defer for session in found) and recorder.can_defer()


# Loggers


def _trainer_log(original: Any, connector: Any, metrics: dict[str, Any], step: int | None = None) -> None:
    loggers = connector.trainer.loggers
    if not metrics or not (mine := ours(loggers)):
        return original(connector, metrics, step)

    if not lightning_metrics.is_in_epoch(connector):
        _warn_of_unsynced_objects(connector)

    def log(row_step: Any, logger: Any, row: dict[str, Any]) -> None:
        if isinstance(row_step, Tensor):  # it was logged as a metric, and has been read with the others
            row = dict(row)
            row_step = row.pop("step")
        logger.log_metrics(metrics=row, step=int(row_step) if type(row_step) is float else row_step)
        logger.save()

    needs_own = any(logger._session.plan.options.needs_own_values for logger in mine)
    own = lightning_metrics.unsynced_values(connector) if needs_own else ()
    with thread.having("unsynced", {name: value for name, value in own if name in metrics and name != "step"}):
        if not _may_defer(loggers):
            return original(connector, metrics, step)
        row, row_step = lightning_metrics.take_row(original, connector, metrics, step)
        row = {**row, "step": row_step} if isinstance(row_step, Tensor) else row
        _log_deferred(loggers, row, functools.partial(log, row_step))
    if not lightning_metrics.is_in_epoch(connector):  # the hooks that follow may read another logger's file
        relay.of_this_core().deliver(wait=True)


def _warn_of_unsynced_objects(connector: Any) -> None:
    trainer = connector.trainer
    if trainer.world_size > 1 and trainer.is_global_zero and trainer.strategy.root_device.type == "xla":
        for name in lightning_metrics.unsynced_objects(connector):
            where = f", logged at {line}," if (line := lightning_metrics.line_that_logs(name)) else ""
            _once(
                name,
                f"{name!r}{where} is the value of one core's data alone. torchmetrics syncs through torch.distributed,"
                " which Lightning does not start on XLA. Give the metric a dist_sync_fn that calls xm.all_gather, and"
                " distributed_available_fn=lambda: True, as in this package's recipe for torchmetrics.",
            )


@not_compiled
def _fabric_log(original: Any, fabric: Any, metrics: Mapping[str, Any], step: int | None = None) -> None:
    is_flat = isinstance(metrics, Mapping) and all(map(_is_scalar, metrics.values()))
    if not is_flat or not _may_defer(fabric.loggers):
        return original(fabric, metrics, step)
    row, session = dict(metrics), ours(fabric.loggers)[0]._session
    # Fabric's own read is safe under a rank check. To hold a pending tensor would change that core's next graph.
    is_pending = fabric.world_size > 1 and not all(
        xla_tensors.is_computed(one) for one in row.values() if can_wait(one)
    )
    if is_pending and not session.all_cores_log(fabric.global_rank, row):
        row = _computed(row)
    _log_deferred(fabric.loggers, row, lambda logger, row: logger.log_metrics(metrics=row, step=step))


def _is_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Number | str | None)


def _computed(row: dict[str, Any]) -> dict[str, Any]:
    keys = [key for key, value in row.items() if can_wait(value)]
    return {**row, **dict(zip(keys, snapshot.computed([row[key] for key in keys]), strict=True))}


def _want_numbers(loggers: list[Any]) -> list[Any]:
    return [logger for logger in loggers if not (ours([logger]) and logger._takes_tensors())]


def _may_defer(loggers: list[Any]) -> bool:
    if not _defers(loggers):
        return False
    if not (others := _want_numbers(loggers)):
        return True
    if any(logger._session.plan.options.per_core for logger in ours(others)):  # their own values would be gone by then
        return False
    return all(
        patches.OTHER_LOG.wrap_in_class(logger, _other_log)
        and patches.OTHER_SAVE.wrap_in_class(logger, _after_waiting_calls)
        and patches.OTHER_FINALIZE.wrap_in_class(logger, _after_waiting_calls)
        for logger in others
    )


def _log_deferred(loggers: list[Any], row: dict[str, Any], log: Callable[[Any, dict[str, Any]], None]) -> None:
    def log_to_others(numbers: dict[str, Any]) -> None:
        for logger in others:
            log(logger, numbers)

    if others := _want_numbers(loggers):
        if not cores.is_only_core():
            row = _computed(row)  # one core alone may call their `save`, and must not have to run a graph for it
        numbers = Numbers(row)
        numbers.read_later("loggers", is_wanted=True)
    for logger in loggers:
        if not any(logger is other for other in others):
            log(logger, row)
    if others:
        relay.of_this_core().add(relay.WaitingCall(log_to_others, numbers, bool(ours(others))))


def _other_log(original: Any, logger: Any, *args: Any, **kwargs: Any) -> Any:
    """Queue a direct call behind the deferred ones. ``LearningRateMonitor`` makes one at each step."""
    metrics = args[0] if args else kwargs.get("metrics")
    is_plain = isinstance(metrics, dict) and PLAIN.issuperset(map(type, metrics.values()))
    if not is_plain or not relay.of_this_core().is_waiting():
        return _after_waiting_calls(original, logger, *args, **kwargs)

    def call(row: dict[str, Any]) -> None:
        if args:
            original(logger, row, *args[1:], **kwargs)
        else:
            original(logger, **{**kwargs, "metrics": row})

    return relay.of_this_core().add(relay.WaitingCall(call, Numbers(metrics or {}), bool(ours([logger]))))


def _after_waiting_calls(original: Any, *args: Any, **kwargs: Any) -> Any:
    relay.of_this_core().deliver(wait=True)
    return original(*args, **kwargs)


# The progress bar


def _defers_bar(connector: Any) -> bool:
    return lightning_metrics.is_in_epoch(connector) and _defers(connector.trainer.loggers)


def _bar_read(original: Any, value: Any) -> Any:
    return value if thread.bar_values is _BarValues.STAY_TENSORS else original(value)


def _step_metrics(original: Any, connector: Any) -> dict[str, Any]:
    """Gather a step's metrics without reading the bar's, which Lightning would do several times a step."""
    if thread.bar_values is not _BarValues.UNDECIDED or not _defers_bar(connector):
        return original(connector)
    with thread.having("bar_values", _BarValues.STAY_TENSORS):
        metrics = original(connector)
    # Each key's first value is read at once, on every core, since a custom bar may count on having the key.
    shown = lightning_metrics.shown(connector)
    shown.update({key: value.item() for key, value in metrics["pbar"].items() if key not in shown})
    return {**metrics, "pbar": {}}


def _batch_end(original: Any, connector: Any) -> None:
    original(connector)
    if not _defers_bar(connector):
        return
    with thread.having("bar_values", _BarValues.STAY_TENSORS):
        tensors = connector.metrics["pbar"]
    if tensors:
        is_shown = getattr(bar := connector.trainer.progress_bar_callback, "is_enabled", bar is not None)
        numbers = Numbers(tensors)
        _bars.setdefault(connector, Bar()).add(numbers, is_shown)
        numbers.read_later("bar", is_wanted=is_shown)


def _bar_metrics(original: Any, connector: Any) -> dict[str, Any]:
    """Give a bar the values that have been read, and any other caller this step's, as it gets without us."""
    if (bar := _bars.get(connector)) is not None:
        lightning_metrics.shown(connector).update(bar.arrived())
    is_for_bar = lightning_metrics.is_called_by(connector.trainer.progress_bar_callback)
    with thread.having("bar_values", _BarValues.UNDECIDED if is_for_bar else _BarValues.READ_NOW):
        return original(connector)


def _epoch_end(original: Any, connector: Any) -> None:
    if (bar := _bars.pop(connector, None)) is not None:
        lightning_metrics.shown(connector).update(bar.last())
    relay.of_this_core().deliver(wait=True)
    original(connector)
