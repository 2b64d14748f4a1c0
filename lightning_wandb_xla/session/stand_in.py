"""What ``logger.experiment`` is wherever it is not the run itself."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import wandb

from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.run import report
from lightning_wandb_xla.run.buffer import Call
from lightning_wandb_xla.upstream import wandb_config, wandb_run

_LABELS = ("name", "tags", "notes")
_READ_LATER = (
    *("step", "starting_step", "start_time", "path", "settings", "job_type", "sweep_id", "resumed", "offline"),
    *("disabled", "project_url", "sweep_url"),
)
#: Every core has to hold the same tensors, so these go to the source on every rank.
_ON_EVERY_CORE = ("log", "watch", "unwatch", "finish")


class Source(Protocol):
    def handle(self, wait: bool = True) -> Handle | None: ...

    def details(self) -> Details | None: ...

    def planned_arguments(self) -> dict[str, Any]:
        """The arguments that the run is to be created with."""

    def run(self) -> Any:
        """The run itself, if it exists and the caller writes it."""

    def call(self, call: Call) -> Any:
        """Pass the call to the run, keep it for later or drop it, as the caller's role says."""

    def session(self) -> object:
        """Return what a pickle of the stand-in holds. Its ``stand_in`` is this one."""


class _Nested(dict[str, Any]):
    """A dict inside the summary. To set one of its keys writes all of it again."""

    def __init__(self, values: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(values)
        self._write = write

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return _Nested(value, functools.partial(self.__setitem__, key)) if type(value) is dict else value

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._write(dict(self))


class _Summary(dict[str, Any]):
    def __init__(self, source: Source) -> None:
        object.__setattr__(self, "_source", source)

    def update(self, values: Any = (), **more: Any) -> None:  # type: ignore[override]
        values = dict(values, **more)
        super().update(values)
        self._source.call(("summary", (values,), {}))

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return _Nested(value, functools.partial(self.__setitem__, key)) if type(value) is dict else value

    def __delitem__(self, key: str) -> None:
        self._source.call(("summary", ({},), {}))  # it opens a run that was set aside
        super().__delitem__(key)
        if (run := self._source.run()) is not None:
            del run.summary[key]

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class StandIn:
    """Knows the run's identity, labels and config without attaching to it, and takes every call that a run takes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._config: tuple[object, Any] | None = None
        self._summary = _Summary(source)
        self._assigned: dict[str, Any] = {}
        self._remembered: dict[str, Any] = {}

    def remember(self, run: Any) -> None:
        """Keep what the script may read of a run that is about to be set aside."""
        self._remembered = {name: getattr(run, name) for name in _READ_LATER if hasattr(wandb.Run, name)}
        self._assigned = {}
        self._summary.clear()
        dict.update(self._summary, wandb_run.summary_of(run))

    def summary_of_its_own(self) -> dict[str, Any]:
        """Return what was remembered of the summary, less the entries that wandb and we keep up to date."""
        return {key: value for key, value in self._summary.items() if not key.startswith("_") and key != report.KEY}

    @property
    def summary(self) -> Any:
        return self._summary if (run := self._source.run()) is None else run.summary

    @property
    def config(self) -> Any:
        handle, details = self._source.handle(wait=False), self._source.details()
        if self._config is None or self._config[0] != details:
            sweep = wandb_config.of_sweep()
            values, locked = {**self._source.planned_arguments().get("config", {}), **sweep}, list(sweep)
            if details is not None:
                values, locked = {**values, **details.config}, details.locked
            config = wandb_config.detached(values, locked, lambda new: self._source.call(("config", (new,), {})))
            wandb_config.make_picklable(config, handle and handle.id, credentials.hide_in)
            self._config = details, config
        return self._config[1]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(wandb.Run, name):
            raise AttributeError(f"A wandb run has no attribute {name!r}")
        source = self._source
        if name in _ON_EVERY_CORE:
            return getattr(source, name)
        if callable(getattr(wandb.Run, name)):
            return lambda *args, **kwargs: source.call((name, args, kwargs))
        if name in _LABELS:
            known = (source.handle() and source.details()) or source.handle()
            value = self._assigned.get(name, getattr(known, name, source.planned_arguments().get(name)))
            return tuple(value or ()) if name == "tags" else value
        known = source.handle() if name in Handle._fields else source.run()
        return getattr(known, name, self._remembered.get(name, source.planned_arguments().get(name)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LABELS:
            self._assigned[name] = value
            self._source.call(("setattr", (name, value), {}))
        else:
            super().__setattr__(name, value)

    def __enter__(self) -> "StandIn":
        return self

    def __exit__(self, *exception: object) -> None:
        self.finish()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._source.session(), "stand_in")
