"""``XlaRankCallback``, less its base class."""

from typing import Any, TypeVar

from lightning_wandb_xla.adapter import holder, hooks
from lightning_wandb_xla.notices import say
from lightning_wandb_xla.ranks import binding, cores, ownership
from lightning_wandb_xla.run import resume
from lightning_wandb_xla.session import process, stages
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
            session.parts.monitor.resume(trainer.global_step)

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """For data that comes from no ``DataLoader``."""
        for session in holder.sessions(trainer.loggers):
            session.parts.monitor.move()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        theirs = resume.run_in(checkpoint)
        for session in holder.sessions(trainer.loggers):
            connection = session.writer()
            if theirs and connection and connection.is_live and theirs["id"] != connection.handle.id:
                origin = {name: theirs.get(name) for name in ("id", "project", "entity")}
                origin["global_step"] = checkpoint.get("global_step")
                if connection.run.config.get(resume.ORIGIN) != origin:
                    connection.run.config.update({resume.ORIGIN: origin}, allow_val_change=True)
                    say(
                        f"this checkpoint is from run {theirs['id']}; to continue that run instead of starting"
                        f" {connection.handle.id}, give the logger resume_from_checkpoint={str(trainer.ckpt_path)!r}."
                    )

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Fabric's one early hook. With one device, ``launch`` may never have been called."""
        sessions = holder.sessions(fabric.loggers)
        if sessions or not self._is_automatic:
            ownership.claim(lightning.unwrapped(module))
        for session in sessions:
            if session.callers.strategy_core is None and fabric.world_size == 1:
                stages.join(session, cores.strategy_core(fabric.strategy), tell_all_hosts=False)
            process.monitor(session)  # `launch()` without a function has ended its stage
