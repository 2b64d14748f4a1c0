"""What ``logger.experiment`` is for everyone but the writer."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import wandb

from lightning_wandb_xla.upstream import wandb as upstream

if TYPE_CHECKING:
    from lightning_wandb_xla.run.session import Session


@dataclass
class Journal:
    """Writes made before the run exists. Whoever creates the run replays them."""

    config: dict[str, Any] = field(default_factory=dict)
    calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)

    def replay(self, run: upstream.Run) -> None:
        if self.config:
            run.config.update(self.config, allow_val_change=True)
        for name, args, kwargs in self.calls:
            (run.summary.update if name == "summary" else getattr(run, name))(*args, **kwargs)


class _Summary(dict[str, Any]):
    def __init__(self, session: "Session") -> None:
        vars(self)["_session"] = session

    def update(self, values: Any) -> None:  # type: ignore[override]
        super().update(values)
        self._session.remember("summary", dict(values))

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


class StandIn:
    """Knows the run's identity and config, and takes every call that a run takes without recording it."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._config: tuple[object, Any] | None = None
        self.summary = _Summary(session)
        # Every core has to hold the same tensors, so these do reach the session.
        self.log, self.watch, self.unwatch, self.finish = session.log, session.watch, session.unwatch, session.finish

    @property
    def config(self) -> Any:
        session = self._session
        handle = session.identity(wait=False)
        if self._config is None or self._config[0] is not handle:
            sweep = upstream.sweep_config()
            values = {**session.init.get("config", {}), **session.journal.config, **sweep}
            values, locked = ({**values, **handle.config}, handle.locked) if handle else (values, list(sweep))
            self._config = handle, upstream.detached_config(values, locked, session.remember_config)
        return self._config[1]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(wandb.Run, name):
            raise AttributeError(f"A wandb run has no attribute {name!r}")
        if callable(getattr(wandb.Run, name)):
            return lambda *args, **kwargs: self._session.remember(name, *args, **kwargs)
        return getattr(self._session.identity(), name, self._session.init.get(name))

    def __enter__(self) -> "StandIn":
        return self

    def __exit__(self, *exception: object) -> None:
        self.finish()

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (self._session,)
