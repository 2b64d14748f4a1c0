"""Finds the first logged value that is not finite, and the rank that had it first.

A rank's fact is a list. It begins with how many optimizer steps the rank had taken, which unlike a row's own step has
one meaning for all keys. A fraction gives the key's position in the step. A phrase follows that says what it found.
"""

import math
import re
import textwrap
from collections.abc import Callable, Container, Mapping
from typing import Any

from torch import Tensor

from lightning_wandb_xla import loop, self_log
from lightning_wandb_xla.client.rows import Values
from lightning_wandb_xla.health.replicas import read_later
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.util.patch import TRAINERS, Patches

#: The facts in a rank's status, and the causes of their findings.
VALUE, PARAMETER = "nonfinite value", "nonfinite parameter"
_MOST_WAITING = 2000
_WATCHED = {"gradients_nonfinite/": "the gradient of", "parameters_nonfinite/": "the parameter"}
patches = Patches()


@patches.wrap(
    TRAINERS,
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector.on_batch_end",
    why="A logger hears only of every log_every_n_steps step, and the first NaN may be in any.",
)
def _end_batch(original: Callable[..., None], connector: Any) -> None:
    original(connector)
    trainer = connector.trainer
    if trainer.training:
        values = {
            one.meta.name: getattr(one, "_unsynced", one._forward_cache)
            for one in trainer._results.values()
            if one.is_tensor and one.meta.on_step
        }
        loop.tell("on_values", values, trainer.fit_loop.epoch_loop._batches_that_stepped, self_log.lines_of(trainer))


@patches.wrap("torch.amp", ":GradScaler.scale", why="Under a scaler, gradients that are not finite are routine.")
def _scale(original: Callable[..., object], scaler: Any, outputs: object) -> object:
    if scaler.is_enabled():
        loop.tell("on_scaled_loss")
    return original(scaler, outputs)


class ValueChecker:
    """Checks one rank's values, and adds no read that waits: those on a device wait until the script logs a row."""

    _has_scaler = False

    def __init__(self, job: Job, rank: Rank) -> None:
        self._job, self._rank = job, rank
        self._last_finite: dict[str, int] = {}
        #: Each with its key, and the other arguments of ``check``.
        self._waiting: list[tuple[Tensor, str, int, int, Mapping[str, str]]] = []

    def note_scaler(self) -> None:
        self._has_scaler = True

    def add(self, values: Values, order: int, step: int, lines: Mapping[str, str]) -> None:
        """Check values that may be tensors, now or later."""
        for key, value in values.items():
            if not isinstance(value, Tensor) or value.is_cpu:
                self.check({key: value}, order, step, lines)
            elif value.numel() == 1:
                self._waiting.append((value.detach(), key, order, step, lines))
        if len(self._waiting) > _MOST_WAITING:
            self.check_waiting()

    def check_waiting(self, step: int | None = None, row: Container[str] = (), is_last: bool = False) -> None:
        """Check all but those that are in this step's row, which is checked anyway."""
        waiting = [entry for entry in self._waiting if entry[3] != step or entry[1] not in row]
        self._waiting = []

        def check(tensors: list[Tensor]) -> None:
            for tensor, (_, key, *rest) in zip(tensors, waiting, strict=False):
                self.check({key: tensor}, *rest)  # type: ignore[arg-type]

        read_later([entry[0] for entry in waiting], check, is_last)

    def check(self, values: Values, order: int, step: int, lines: Mapping[str, str]) -> None:
        """Check host values that the rank had after ``order`` optimizer steps. ``lines`` says where each is logged."""
        for key, value in values.items():
            if isinstance(value, Tensor) and value.numel() == 1:
                value = value.item()
            if type(value) is not float:
                continue
            last = self._last_finite.get(key)
            if math.isfinite(value):
                self._last_finite[key] = step
            elif self._has_scaler and re.search("grad|norm", str(key)):  # the scaler skips that step
                continue
            elif last is not None or math.isnan(value):  # a best value begins at infinity
                # Lightning may have added to the name that the script gave.
                line = lines.get(max((name for name in lines if name in str(key)), key=len, default=""))
                where = f", logged at {line}," if line else ""
                since = "" if last is None or last >= step - 1 else f" (it was last seen finite at step {last})"
                # A step's later keys, such as a gradient norm, may have it from another rank's earlier one.
                position = [*self._last_finite, key].index(key) / 1e6
                self._note(VALUE, order + position, f"{key!r}{where} was {value} at step {step}{since}")

    def check_watched(self, values: Values, order: int, step: int) -> None:
        """Find the first tensor of a ``watch`` row that is not finite. A gradient comes before the update."""
        for prefix, what in _WATCHED.items():
            for key in values:
                if key.startswith(prefix) and values[key]:
                    self._note(PARAMETER, order, f"{what} {key.removeprefix(prefix)!r}, at step {step}")

    def _note(self, name: str, order: float, found: str) -> None:
        if order < self._job.own_status(self._rank).facts.get(name, [math.inf])[0]:
            self._job.set_fact(self._rank, name, [order, found])


def value_finding(by_rank: dict[int, tuple[float, str]], is_whole_job: bool) -> str | None:
    if not by_rank:
        return None
    order, what = min(by_rank.values())
    ranks = [str(rank) for rank in by_rank if by_rank[rank][0] == order]
    names = textwrap.shorten(", ".join(ranks), 40, placeholder=" and others")
    who = f"rank {names} had it first" if len(ranks) == 1 else f"ranks {names} had it by then"
    scope = "" if is_whole_job else ", of this host's ranks"
    return (
        f"The first non-finite value: {what}, and {who}{scope}. Look at that batch, for a division by zero or a log of"
        " zero, and at the learning rate. It may have begun in a step that was not logged."
    )


def parameter_finding(by_rank: dict[int, tuple[float, str]]) -> str | None:
    return f"The first non-finite tensor that watch saw is {min(by_rank.values())[1]}." if by_rank else None
