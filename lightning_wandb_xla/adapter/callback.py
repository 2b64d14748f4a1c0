"""``XlaRankCallback``, less its base class."""

import functools
from typing import Any, TypeVar

from lightning_wandb_xla.adapter import fabric as fabric_hooks
from lightning_wandb_xla.adapter import holder, hooks
from lightning_wandb_xla.notices import say
from lightning_wandb_xla.ranks import binding, ownership
from lightning_wandb_xla.run import resume
from lightning_wandb_xla.upstream import lightning, xla

C = TypeVar("C", bound="RankMixin")


class RankMixin:
    #: Added by the entry point, and so inert unless the job has our logger.
    _is_automatic = False

    def __init__(self) -> None:
        binding.bind()

    @classmethod
    def _automatic(cls: type[C]) -> C:
        hooks.install()  # this may be the other Lightning package, imported since the logger was constructed
        callback = cls.__new__(cls)
        callback.__setstate__({"_is_automatic": True})
        return callback

    def __getstate__(self) -> dict[str, Any]:
        return {"_is_automatic": self._is_automatic, **vars(self)}  # never empty, so that `__setstate__` is called

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
        if not self._is_automatic:
            binding.bind()
            xla.before_core_starts(binding.bind)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if holder.ours(trainer.loggers) or not self._is_automatic:
            ownership.claim(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        for logger in holder.ours(trainer.loggers):
            logger._follow_trainer(trainer)  # for a model that a `setup` hook has begun to watch
        self.on_validation_end(trainer, pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        for session in holder.sessions(trainer.loggers):
            session.progress(trainer.global_step)

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Count the batch as progress, even if it came from no ``DataLoader``."""
        for session in holder.sessions(trainer.loggers):
            session.progress()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        def note_origin(theirs: dict[str, Any], run: Any) -> None:
            origin = {name: theirs.get(name) for name in ("id", "project", "entity")}
            origin["global_step"] = checkpoint.get("global_step")
            if theirs["id"] != run.id and run.config.get(resume.ORIGIN) != origin:
                run.config.update({resume.ORIGIN: origin}, allow_val_change=True)
                say(
                    f"this checkpoint is from run {theirs['id']}; to continue that run instead of starting"
                    f" {run.id}, give the logger resume_from_checkpoint={str(trainer.ckpt_path)!r}."
                )

        if theirs := resume.run_in(checkpoint):
            for session in holder.sessions(trainer.loggers):
                session.call("note which run the checkpoint is from", functools.partial(note_origin, theirs))

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        if holder.ours(fabric.loggers) or not self._is_automatic:
            ownership.claim(lightning.unwrapped(module))
        fabric_hooks.after_setup(fabric, module)
