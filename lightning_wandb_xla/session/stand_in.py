"""What ``logger.experiment`` is wherever it is not the run itself, and the calls that wait for a run to exist."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

import numpy as np
from torch import Tensor

from lightning_wandb_xla.client import config as wandb_config
from lightning_wandb_xla.client import run as wandb_run
from lightning_wandb_xla.client.rows import Row
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.job.run_info import RunInfo
from lightning_wandb_xla.session.lifecycle import Owner
from lightning_wandb_xla.util import nested

if TYPE_CHECKING:
    from wandb.sdk.wandb_config import Config

    from lightning_wandb_xla.session.session import Session

LABELS = ("name", "tags", "notes")
#: A process that has made this many calls without launching anything is taken to be its own job.
LIMIT = 1000


class RunCall(NamedTuple):
    #: A method of the run, or one of "config", "summary" and "setattr".
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = {}

    def make(self, run: Run) -> object:
        if self.name == "config":
            return run.config.update(self.args[0], allow_val_change=True)
        if self.name == "setattr":
            return setattr(run, *self.args)  # type: ignore[func-returns-value]
        method = run.summary.update if self.name == "summary" else getattr(run, self.name)
        return method(*self.args, **self.kwargs)


def by_value(value: object) -> Any:
    """Return a copy that later changes to the value do not reach."""

    def copy_leaf(leaf: object) -> object:
        if isinstance(leaf, Tensor) and not leaf.is_meta:
            return leaf.detach().to("cpu", copy=True)
        if isinstance(leaf, np.ndarray | wandb_run.Table):
            return copy.deepcopy(leaf)
        return leaf

    return nested.map_leaves(value, copy_leaf)


@dataclasses.dataclass
class CallBuffer:
    """The calls that were made before the run existed. Whoever creates the run makes them. Pickles hold its fields."""

    config: dict[str, object] = dataclasses.field(default_factory=dict)
    calls: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    #: How many calls came when it was full.
    dropped: int = 0

    def add(self, call: RunCall) -> None:
        if call.name == "config":
            self.config.update(by_value(call.args[0]))
        elif len(self.calls) >= LIMIT:
            self.dropped += 1
        else:
            self.calls.append(by_value(call))


class _Summary(dict[str, object]):
    """It passes each change on. A dict inside it is written again whole."""

    def __init__(self, write: Callable[[dict[str, object]], object], values: Mapping[str, object]) -> None:
        super().__init__(values)
        vars(self)["_write"] = write

    def update(self, values: Any = (), **more: object) -> None:  # type: ignore[override]
        values = dict(values, **more)
        super().update(values)
        self._write(values)

    def __setitem__(self, key: str, value: object) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if type(value) is dict:
            return _Summary(lambda changed: self.update({key: value | changed}), value)
        return value

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


class StandIn:
    """Knows the run's identity, labels and config without attaching to it, and takes every call that a run takes."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._config: tuple[object, Config] | None = None
        self._summary = _Summary(functools.partial(self._call, "summary"), {})
        self._assigned: dict[str, object] = {}

    def _call(self, name: str, /, *args: object, **kwargs: object) -> object:
        return self._session.call(RunCall(name, args, kwargs))

    # Every rank has to hold the same tensors, so these go to the session on each. The run itself gives them to us too.

    def log(self, data: Mapping[str, object], step: SupportsIndex | None = None, commit: bool | None = None) -> None:
        self._session.log(Row.of_user(data, step, commit))

    def watch(self, *args: Any, **kwargs: Any) -> None:
        self._session.watches().watch(*args, **kwargs)

    def unwatch(self, models: Any = None) -> None:
        self._session.watches().unwatch(models)

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        if self._session.lifecycle.owner is Owner.USER:  # the script is finishing its own run
            self._session.claim_run()
        self._session.finish(exit_code)

    @property
    def summary(self) -> object:
        run = self._session.live_run()
        return self._summary if run is None else run.summary

    @property
    def config(self) -> "Config":
        info, metadata = self._session.info, self._session.lifecycle.metadata()
        if self._config is None or self._config[0] != metadata:
            sweep = wandb_config.of_sweep()
            values, locked = self._session.planned_config() | sweep, list(sweep)
            if metadata is not None:
                values, locked = values | metadata.config, metadata.locked
            on_change = functools.partial(self._call, "config")
            self._config = metadata, wandb_config.detached(getattr(info, "id", None), values, locked, on_change)
        return self._config[1]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Run, name):
            raise AttributeError(f"A wandb run has no attribute {name!r}")
        if callable(getattr(Run, name)):
            return functools.partial(self._call, name)
        session = self._session
        known: object
        if name in LABELS:
            known = session.wait_for_info() and (session.lifecycle.metadata() or session.info)
        elif name in RunInfo._fields:
            known = session.wait_for_info()
        else:
            known = session.live_run()
        value = self._assigned.get(name, getattr(known, name, session.init.get(name)))
        return tuple(value or ()) if name == "tags" else value  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: object) -> None:
        if name in LABELS:
            self._assigned[name] = value
            self._call("setattr", name, value)
        else:
            super().__setattr__(name, value)

    def __enter__(self) -> "StandIn":
        return self

    def __exit__(self, *exception: object) -> None:
        self.finish()

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._session, "stand_in")
