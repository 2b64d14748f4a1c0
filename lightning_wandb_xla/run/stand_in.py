"""What ``logger.experiment`` is wherever it is not the run itself."""

from typing import Any, Protocol

import wandb

from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.run.buffer import Call
from lightning_wandb_xla.upstream import wandb_config

_LABELS = ("name", "tags", "notes")
#: Every core has to hold the same tensors, so these go to the source on every rank.
_ON_EVERY_CORE = ("log", "watch", "unwatch", "finish")


class Source(Protocol):
    def handle(self, wait: bool = True) -> Handle | None: ...

    def details(self) -> Details | None: ...

    def planned(self) -> dict[str, Any]:
        """The arguments that the run is to be created with."""

    def run(self) -> Any:
        """The run itself, if it exists and the caller writes it."""

    def write(self, call: Call) -> Any:
        """Pass the call to the run, keep it for later or drop it, as the caller's role says."""


class _Summary(dict[str, Any]):
    def __init__(self, source: Source) -> None:
        object.__setattr__(self, "_source", source)

    def update(self, values: Any = (), **more: Any) -> None:  # type: ignore[override]
        values = dict(values, **more)
        super().update(values)
        self._source.write(("summary", (values,), {}))

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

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
        self.kept_summary = _Summary(source)
        self._assigned: dict[str, Any] = {}

    @property
    def summary(self) -> Any:
        return self.kept_summary if (run := self._source.run()) is None else run.summary

    @property
    def config(self) -> Any:
        handle, details = self._source.handle(wait=False), self._source.details()
        if self._config is None or self._config[0] != details:
            sweep = wandb_config.of_sweep()
            values, locked = {**self._source.planned().get("config", {}), **sweep}, list(sweep)
            if details is not None:
                values, locked = {**values, **details.config}, details.locked
            config = wandb_config.detached(values, locked, lambda new: self._source.write(("config", (new,), {})))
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
            return lambda *args, **kwargs: source.write((name, args, kwargs))
        if name in _LABELS:
            known = (source.handle() and source.details()) or source.handle()
            value = self._assigned.get(name, getattr(known, name, source.planned().get(name)))
            return tuple(value or ()) if name == "tags" else value
        known = source.handle() if name in Handle._fields else source.run()
        return getattr(known, name, source.planned().get(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _LABELS:
            self._assigned[name] = value
            self._source.write(("setattr", (name, value), {}))
        else:
            super().__setattr__(name, value)

    def __enter__(self) -> "StandIn":
        return self

    def __exit__(self, *exception: object) -> None:
        self.finish()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._source, "stand_in")
