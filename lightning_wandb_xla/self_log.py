"""Keeps what Lightning forgets of a call of ``self.log``: each rank's own part in a synced value, and the user's line.

``per_core``, ``health`` and the checks of logged numbers need them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_wandb_xla.session.stage import this_thread
from lightning_wandb_xla.util import frames
from lightning_wandb_xla.util.patch import TRAINERS, Patches

patches = Patches()


@patches.wrap(
    TRAINERS,
    "trainer.connectors.logger_connector.result:_ResultCollection.update_metrics",
    why="Lightning keeps only a metric's synced value, and neither each rank's own nor the line that logged it.",
)
def _update_metrics(original: Callable[..., None], results: Any, key: str, value: Tensor, *args: object) -> None:
    original(results, key, value, *args)
    metric = results[key]
    if not hasattr(metric, "_line"):
        metric._line = frames.place_here()
    if metric.is_tensor and metric.meta.on_step and metric.meta.sync.should:
        metric._unsynced = value


def lines_of(trainer: Any) -> dict[str, str]:
    """Return the line of each ``self.log`` in the loop that the Trainer is running, by its key."""
    results = (trainer and trainer._results) or {}
    return {metric.meta.name: metric._line for metric in results.values() if hasattr(metric, "_line")}


def unsynced_values() -> dict[str, Tensor]:
    """Return this rank's own part in each metric that the Trainer is logging with ``sync_dist=True``."""
    trainer = this_thread.trainer
    results, found = trainer and trainer._results, {}
    if not results:
        return {}
    on_step = trainer._logger_connector._first_loop_iter is not None
    for metric in results.values():  # of every loader, since the epoch's row has them all
        meta = metric.meta
        if metric.has_reset or not (metric.is_tensor and meta.sync.should and meta.logger):
            continue
        name = results._forked_name(metric, on_step)[1]
        if on_step and hasattr(metric, "_unsynced"):
            found[name] = metric._unsynced
        elif not on_step and meta.on_epoch:
            found[name] = metric.value / metric.cumulated_batch_size if meta.is_mean_reduction else metric.value
    return found
