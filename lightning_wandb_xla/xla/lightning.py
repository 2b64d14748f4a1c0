"""Takes Lightning's reads of logged tensors out of the step, for loggers and for the progress bar.

It acts only where the job has our logger with ``defer_metrics``. It has the private names on the way from ``self.log``
to Lightning's loggers.
"""

import collections
import contextlib
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from lightning_wandb_xla.client.rows import PLAIN, Values
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.rank import thread_key, thread_rank
from lightning_wandb_xla.session.holder import is_ours, sessions_of
from lightning_wandb_xla.util import frames, nested
from lightning_wandb_xla.util.patch import FABRICS, TRAINERS, Patches
from lightning_wandb_xla.util.torch import not_compiled
from lightning_wandb_xla.xla import api
from lightning_wandb_xla.xla.lazy_row import LazyRow
from lightning_wandb_xla.xla.reads import is_only_rank, of_this_rank

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import Logger
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector

patches = Patches()
bar_patches = Patches()


def install_for_bar(trainer: "Trainer") -> None:
    if _defers(trainer.loggers):
        for session in sessions_of(trainer.loggers):
            bar_patches.apply_while_alive(session)


@contextlib.contextmanager
def settled(trainer: "Trainer | None" = None) -> Iterator[None]:
    """Give the other loggers all their rows as a rank's stage ends. After an error, the recorder's ``drain`` does."""
    try:
        yield
        of_this_rank().calls.make()
    finally:
        if trainer is not None:
            _bars.pop(trainer._logger_connector, None)


def _defers(loggers: Sequence[object]) -> bool:
    return {session.options.defer for session in sessions_of(loggers)} == {True} and api.can_defer()


def _is_in_epoch(connector: "_LoggerConnector") -> bool:
    return connector._first_loop_iter is not None


# The Trainer


@patches.wrap(
    TRAINERS,
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector.log_metrics",
    why="The Trainer reads each metric from the device before a logger sees it.",
)
def _log_metrics(
    original: Callable[..., None], connector: "_LoggerConnector", metrics: Values, step: int | None = None
) -> None:
    """Do what Lightning does, but leave the tensors unread."""
    trainer = connector.trainer
    others = _other_loggers(trainer.loggers)
    if not metrics or others is None:
        return original(connector, metrics, step)
    connector._logged_metrics.update(metrics)
    row = dict(metrics)
    if step is None and "step" not in row:
        row.setdefault("epoch", trainer.current_epoch)
        step = trainer.fit_loop.epoch_loop._batches_that_stepped

    def log(logger: "Logger", row: Values) -> None:
        row = dict(row)
        row_step = row.pop("step") if step is None else step
        if not api.is_on_xla(row_step):
            row_step = int(row_step)
        logger.log_metrics(metrics=row, step=row_step)  # type: ignore[arg-type]  # ours takes a tensor
        logger.save()

    _log_deferred(trainer.loggers, others, row, log)
    if not _is_in_epoch(connector):  # the hooks that follow may read another logger's file
        of_this_rank().calls.make()


# Fabric

#: By its third call with some keys, a step's collective has shown that each rank that logs them has made its first.
_DECIDING_CALL = 3
_MOST_COUNTED = 400
#: For each job, rank and set of keys.
_fabric_calls: collections.Counter[object] = collections.Counter()
_is_logged_by_all: dict[object, bool] = {}


@patches.wrap(
    FABRICS, "fabric:Fabric.log_dict", why="Fabric reads each metric from the device before a logger sees it."
)
@not_compiled
def _log_dict(original: Callable[..., None], fabric: "Fabric", metrics: Values, step: int | None = None) -> None:
    is_flat = isinstance(metrics, Mapping) and all(map(_is_scalar, metrics.values()))
    others = _other_loggers(fabric.loggers)
    if not is_flat or others is None:
        return original(fabric, metrics, step)
    row = dict(metrics)
    # Fabric's own read is safe under a rank check. To hold a pending tensor would change that rank's next graph.
    is_pending = fabric.world_size > 1 and any(map(api.is_pending, row.values()))
    if is_pending and not _all_ranks_log(sessions_of(fabric.loggers)[0].job, row):
        row = _computed(row)
    _log_deferred(fabric.loggers, others, row, lambda logger, row: logger.log_metrics(metrics=row, step=step))


def _is_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Number | str | None)


def _all_ranks_log(job: Job, row: Values) -> bool:
    """Whether every rank is known to log these keys. For all ranks of a host, it turns true at the same call."""
    keys = ascii(sorted(map(str, row)))
    name = job, thread_key(), keys
    if thread_rank() and (name in _fabric_calls or len(_fabric_calls) < _MOST_COUNTED):
        _fabric_calls[name] += 1
        if _fabric_calls[name] == 1:
            job.note_did(keys)
        elif _fabric_calls[name] == _DECIDING_CALL:
            api.wait_for_device()
            _is_logged_by_all[name] = job.all_ranks_did(keys)
    return _is_logged_by_all.get(name, False)


def _computed(row: Values) -> Values:
    """Return the same values with none pending. It starts the graph that a read would, and does not wait for it."""
    clones = {key: value.detach().clone() for key, value in row.items() if api.is_pending(value)}
    api.compute(clones.values())
    return row | clones


# Loggers that take only plain numbers

_OWN_PACKAGES = ("lightning", "lightning_fabric", "lightning_utilities", "lightning_wandb_xla", "pytorch_lightning")


def _other_loggers(loggers: Sequence[Any]) -> "list[Logger] | None":
    """Return those that take only numbers, or None unless all can get their rows late.

    Their direct calls are kept in order from now on.
    """
    others = [logger for logger in loggers if not (is_ours(logger) and logger._takes_tensors())]
    if not _defers(loggers) or not all(map(_is_lightnings_own, others)):
        return None
    for logger in others:
        for name, replacement in _LOGGER_METHODS.items():
            of_this_rank().calls.wrap_method(type(logger), name, replacement)
    return others


def _is_lightnings_own(logger: object) -> bool:
    """Whether its methods are Lightning's, unchanged. Any other may look at the Trainer, which moves on meanwhile."""
    functions = [inspect.getattr_static(logger, name, None) for name in _LOGGER_METHODS]
    for function in functions:  # the list grows by what each one wraps
        if getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in _OWN_PACKAGES:
            return False
        if hasattr(function, "__wrapped__"):
            functions.append(function.__wrapped__)
    return not is_ours(logger) and not vars(logger).keys() & _LOGGER_METHODS


def _log_deferred(
    loggers: Sequence["Logger"], others: "list[Logger]", row: Values, log: Callable[["Logger", Values], None]
) -> None:
    def log_to_others(numbers: Values) -> None:
        for logger in others:
            log(logger, numbers)

    if others and not is_only_rank():
        row = _computed(row)  # one rank alone may call their `save`, and must not have to run a graph for it
    for logger in loggers:
        if logger not in others:
            log(logger, row)
    if others:
        lazy = LazyRow(row)
        of_this_rank().hold(lazy, "loggers", lazy.pending_keys, lambda: None)
        of_this_rank().calls.add(lazy, log_to_others)


def _log_in_turn(original: Callable[..., object], logger: "Logger", *args: object, **kwargs: object) -> object:
    """Queue a direct call, which would overtake the rows that are being read. ``LearningRateMonitor`` makes them."""
    call = {"args": args, "kwargs": kwargs}
    if not of_this_rank().calls.are_waiting() or not PLAIN.issuperset(map(type, nested.leaves(call))):
        return _after_waiting_calls(original, logger, *args, **kwargs)
    of_this_rank().calls.add(LazyRow(call), lambda call: original(logger, *call["args"], **call["kwargs"]))
    return None


def _after_waiting_calls(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Make a call that would miss the rows that are being read."""
    of_this_rank().calls.make()
    return original(*args, **kwargs)


#: Patches on the class of each other logger beside ours. They stay until the rank leaves.
_LOGGER_METHODS: dict[str, Callable[..., object]] = {
    "log_metrics": _log_in_turn,
    "save": _after_waiting_calls,
    "finalize": _after_waiting_calls,
}


# The progress bar


class _EpochMetrics(NamedTuple):
    """The progress bar's metrics in one epoch."""

    #: The newest values that have been read.
    read: Values
    #: For each set of keys, the last row that has them.
    last: dict[object, LazyRow]


#: The threads in which Lightning leaves the bar's tensors unread for now.
_keeping_tensors: set[int] = set()
_bars: weakref.WeakKeyDictionary[object, _EpochMetrics] = weakref.WeakKeyDictionary()
_READ_OFTEN = "A progress bar's metric is read from the device several times a step."


def _defers_bar(connector: "_LoggerConnector") -> bool:
    return _is_in_epoch(connector) and _defers(connector.trainer.loggers)


@bar_patches.wrap(TRAINERS, "trainer.connectors.logger_connector.result:convert_tensors_to_scalars", why=_READ_OFTEN)
def _read_for_bar(original: Callable[[object], object], value: object) -> object:
    return value if threading.get_ident() in _keeping_tensors else original(value)


def _step_metrics(connector: Any) -> dict[str, Values]:
    """Return what ``connector.metrics`` does within an epoch, but with tensors for the bar."""
    try:
        _keeping_tensors.add(threading.get_ident())
        return connector.trainer._results.metrics(on_step=True)
    finally:
        _keeping_tensors.discard(threading.get_ident())


@bar_patches.wrap(
    TRAINERS, "trainer.connectors.logger_connector.logger_connector:_LoggerConnector.metrics", why=_READ_OFTEN
)
def _gather_metrics(original: Callable[..., dict[str, Values]], connector: "_LoggerConnector") -> dict[str, Values]:
    """Gather a step's metrics without reading the bar's."""
    if not _defers_bar(connector):
        return original(connector)
    metrics = _step_metrics(connector)
    # Each key's first value is read at once, on every rank, since a custom bar may count on having the key.
    shown = connector._progress_bar_metrics
    shown.update({key: value.item() for key, value in metrics["pbar"].items() if key not in shown})
    return metrics | {"pbar": {}}


@bar_patches.wrap(
    TRAINERS,
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector.on_batch_end",
    why="No hook runs after a step's last call of self.log.",
)
def _end_batch(original: Callable[..., None], connector: "_LoggerConnector") -> None:
    """Have the step's values read later. A rank that shows no bar reads only as the epoch ends."""
    original(connector)
    tensors = _defers_bar(connector) and _step_metrics(connector)["pbar"]
    if tensors:
        row = LazyRow(tensors)
        bar = connector.trainer.progress_bar_callback
        read, last = _bars.setdefault(connector, _EpochMetrics({}, {}))
        last.pop(tuple(tensors), None)  # so that the newest comes last
        last[tuple(tensors)] = row
        show = (lambda: read.update(row.get())) if getattr(bar, "is_enabled", bar) else None
        of_this_rank().hold(row, "bar", row.pending_keys, show)


@bar_patches.wrap(
    TRAINERS,
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector.progress_bar_metrics",
    why="The bar can do with a value that is a step old, and other callers cannot.",
)
def _bar_metrics(original: Callable[..., Values], connector: "_LoggerConnector") -> Values:
    """Give the bar the values that have been read, and any other caller this step's, as it gets without us."""
    trainer = connector.trainer
    shown = connector._progress_bar_metrics
    if connector in _bars:
        shown.update(_bars[connector].read)
    bar = trainer.progress_bar_callback
    callers = itertools.islice(frames.outwards(), 8)
    is_for_bar = any(frame.f_code.co_name == "get_metrics" and frame.f_locals.get("self") is bar for frame in callers)
    if not is_for_bar and trainer._results and _defers_bar(connector):
        shown.update(trainer._results.metrics(on_step=True)["pbar"])
    return original(connector)


@bar_patches.wrap(
    TRAINERS,
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector.epoch_end_reached",
    why="No hook runs before the bar shows an epoch's last values.",
)
def _end_epoch(original: Callable[..., None], connector: "_LoggerConnector") -> None:
    """Read each key's last value. Every rank does, since that may still be pending."""
    if connector in _bars:
        for row in _bars.pop(connector).last.values():
            of_this_rank().read_now(row)
            connector._progress_bar_metrics.update(row.get())
    of_this_rank().calls.make()
    original(connector)
