"""Writes that are made before the run exists. Whoever creates the run replays them."""

import copy
from typing import Any

import numpy as np
import wandb
from torch import Tensor

from lightning_wandb_xla import nested
from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.upstream import wandb_run

#: A process that has logged this much without launching anything is taken to be its own job.
LIMIT = 1000

#: A method of the run, or one of "config", "summary" and "setattr", with its arguments.
Call = tuple[str, tuple[Any, ...], dict[str, Any]]


def by_value(value: Any) -> Any:
    """A copy that later changes to the value do not reach."""

    def leaf(value: Any) -> Any:
        if isinstance(value, Tensor) and not value.is_meta:
            return value.detach().to("cpu", copy=True)
        return copy.deepcopy(value) if isinstance(value, np.ndarray | wandb.Table) else value

    return nested.map_leaves(value, leaf)


def perform(run: wandb_run.Run, call: Call) -> Any:
    name, args, kwargs = call
    if name == "config":
        return run.config.update(*args, allow_val_change=True)
    if name == "setattr":
        return setattr(run, *args)
    return (run.summary.update if name == "summary" else getattr(run, name))(*args, **kwargs)


class Buffer:
    def __init__(self, config: dict[str, Any] | None = None, calls: list[Call] | None = None, dropped: int = 0) -> None:
        self.config, self.calls = config or {}, calls or []
        #: How many calls came when it was full.
        self.dropped = dropped

    def __bool__(self) -> bool:
        return bool(self.config or self.calls)

    @property
    def is_full(self) -> bool:
        return len(self.calls) >= LIMIT

    def add(self, call: Call) -> None:
        if call[0] == "config":
            self.config.update(credentials.hide_in(by_value(call[1][0])))
        elif self.is_full:
            self.dropped += 1
        else:
            self.calls.append(by_value(call))

    def all_calls(self) -> list[Call]:
        return [("config", (self.config,), {}), *self.calls] if self.config else self.calls

    def as_data(self) -> dict[str, Any]:
        return credentials.hide_in({"config": self.config, "calls": self.calls, "dropped": self.dropped})
