"""Keeps what Lightning forgets of a call of ``self.log``: each rank's own part in a synced value, and the user's line.

``per_core`` and ``health`` need both.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_wandb_xla.util import frames
from lightning_wandb_xla.util.patch import TRAINERS, Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection

patches = Patches()
#: Where ``self.log`` was first given each name.
_lines: dict[str, str | None] = {}


@patches.wrap(
    TRAINERS,
    "trainer.connectors.logger_connector.result:_ResultCollection.update_metrics",
    why="Lightning keeps only a metric's synced value, and neither each rank's own nor the line that logged it.",
)
def _update_metrics(
    original: Callable[..., None], results: "_ResultCollection", key: str, value: Tensor, *args: object
) -> None:
    original(results, key, value, *args)
    metric = results[key]
    if metric.meta.name not in _lines:
        _lines[metric.meta.name] = frames.own_place(frames.stack_of(sys._getframe()))
    if metric.is_tensor and metric.meta.on_step and metric.meta.sync.should:
        metric._unsynced = value


def line_that_logs(key: object) -> str | None:
    """Return the line of the ``self.log`` behind a row's key, to which Lightning may have added."""
    names = [name for name in list(_lines) if name in str(key)]
    return _lines.get(max(names, key=len, default=""))


def unsynced_values(trainer: "Trainer") -> dict[str, Tensor]:
    """Return this rank's own part in each metric that the Trainer is logging with ``sync_dist=True``."""
    results, found = trainer._results, {}
    if not results:
        return {}
    on_step = trainer._logger_connector._first_loop_iter is not None
    for _, metric in results.valid_items():
        meta = metric.meta
        if not (metric.is_tensor and meta.sync.should and meta.logger):
            continue
        name = results._forked_name(metric, on_step)[1]
        if on_step and hasattr(metric, "_unsynced"):
            found[name] = metric._unsynced
        elif not on_step and meta.on_epoch:
            found[name] = metric.value / metric.cumulated_batch_size if meta.is_mean_reduction else metric.value
    return found
