"""Puts each row of an evaluation at the training step that it belongs to."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from lightning_wandb_xla.client.rows import STEP_KEY, Values
from lightning_wandb_xla.session.stage import this_thread
from lightning_wandb_xla.util.patch import TRAINERS, Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

patches = Patches()


@contextlib.contextmanager
def at_checkpoints_step(trainer: "Trainer") -> Iterator[None]:
    """Wrap a rank's evaluation. The step lasts only for that, or a later ``fit`` would begin there."""
    loop = trainer.fit_loop.epoch_loop
    before = loop._batches_that_stepped
    try:
        with patches.applied():
            yield
    finally:
        loop._batches_that_stepped = before


@patches.wrap(
    TRAINERS,
    "trainer.connectors.checkpoint_connector:_CheckpointConnector.restore_loops",
    why="Only fit restores the step, so validate and test log every checkpoint at step 0.",
)
def _restore_loops(original: Callable[..., None], connector: Any) -> None:
    original(connector)
    trainer, checkpoint = connector.trainer, connector._loaded_checkpoint
    loop = trainer.fit_loop.epoch_loop
    if trainer is this_thread.trainer and trainer.state.fn != "fit" and not loop._batches_that_stepped:
        try:
            step = checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"]
        except (KeyError, TypeError):
            step = checkpoint.get("global_step", 0)
        loop._batches_that_stepped = step


def add_step(row: Values) -> None:
    """Give a row with no step the training step, where wandb's choice would be wrong. That is the last row's step.

    Lightning numbers the rows of ``validation_step`` by their batches.
    """
    trainer = this_thread.trainer
    if trainer is None:
        return
    loop = trainer.fit_loop.epoch_loop
    if trainer.state.fn == "fit":
        # Where validation has a value of the epoch, its last row is at the training step again.
        is_of_epoch = {metric.meta.on_epoch for metric in loop.val_loop._results.values()}
        is_off = trainer.validating or is_of_epoch == {False}
    else:  # the last row may be another checkpoint's
        is_off = loop._batches_that_stepped > trainer.global_step
    if is_off:
        row[STEP_KEY] = loop._batches_that_stepped
