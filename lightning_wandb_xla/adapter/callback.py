"""The implementation of ``XlaRankCallback``, shared by both Lightning packages."""

import functools
import sys
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from lightning_wandb_xla import rank as ranks
from lightning_wandb_xla.adapter import fabric as fabric_hooks
from lightning_wandb_xla.adapter import resume
from lightning_wandb_xla.adapter import trainer as trainer_hooks
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.session.holder import sessions_of
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.util import process
from lightning_wandb_xla.util.log import say

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.pytorch import LightningModule, Trainer

C = TypeVar("C", bound="RankMixin")
#: It is loaded only by a feature that follows the training loop.
_LOOP = "lightning_wandb_xla.loop"


class RankMixin:
    #: Added by the entry point, and so inert unless the job has our logger.
    _is_automatic = False

    def __init__(self) -> None:
        trainer_hooks.bind_thread()

    @classmethod
    def _automatic(cls: type[C]) -> C:
        for session in list(registry.known):  # this may be the other Lightning package, imported since they began
            trainer_hooks.patches.apply_while_alive(session)
            fabric_hooks.patches.apply_while_alive(session)
        callback = cls.__new__(cls)
        callback.__setstate__({"_is_automatic": True})
        return callback

    def __getstate__(self) -> dict[str, object]:
        return {"_is_automatic": self._is_automatic, **vars(self)}  # never empty, so that `__setstate__` is called

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self._is_automatic:
            return
        trainer_hooks.bind_thread()
        if process.is_child() and trainer_hooks.bind_thread not in ranks.on_thread_start:
            ranks.on_thread_start.append(trainer_hooks.bind_thread)
            ranks.worker_patches.apply()

    def _claim(self, loggers: list[Any], model: nn.Module) -> None:
        if ranks.thread_rank() and (sessions_of(loggers) or not self._is_automatic):
            from lightning_wandb_xla.xla import threads

            threads.claim(model)

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._claim(trainer.loggers, pl_module)

    def on_after_setup(self, fabric: "Fabric", module: nn.Module) -> None:
        self._claim(fabric.loggers, module)
        fabric_hooks.after_setup(fabric, module)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        trainer_hooks.follow_watches(trainer)  # for a model that a `setup` hook has begun to watch
        self.on_validation_end(trainer, pl_module)

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if _LOOP in sys.modules:
            sys.modules[_LOOP].resume(trainer.global_step)

    def on_validation_batch_end(self, *args: object, **kwargs: object) -> None:
        """Count the batch as progress, even if it came from no ``DataLoader``."""
        if _LOOP in sys.modules:
            sys.modules[_LOOP].note_batch()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        def note_origin(theirs: dict[str, str], run: Run) -> None:
            origin = {name: theirs.get(name) for name in ("id", "project", "entity")}
            origin["global_step"] = checkpoint.get("global_step")
            if theirs["id"] != run.id and run.config.get(resume.ORIGIN) != origin:
                run.config.update({resume.ORIGIN: origin}, allow_val_change=True)
                say(
                    f"this checkpoint is from run {theirs['id']}; to continue that run instead of starting"
                    f" {run.id}, give the logger resume_from_checkpoint={str(trainer.ckpt_path)!r}."
                )

        theirs = resume.run_in(checkpoint)
        for session in sessions_of(trainer.loggers):
            client = session.writer_client()
            if theirs and client:
                client.try_call("note which run the checkpoint is from", functools.partial(note_origin, theirs))
