"""The implementation of the two callbacks, shared by both Lightning packages."""

import functools
import json
import sys
from typing import TYPE_CHECKING, Any

import yaml
from torch import nn
from typing_extensions import Self

from lightning_wandb_xla import rank as ranks
from lightning_wandb_xla.adapter import fabric as fabric_hooks
from lightning_wandb_xla.adapter import resume
from lightning_wandb_xla.adapter import trainer as trainer_hooks
from lightning_wandb_xla.client import annotate, arguments
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.session.holder import sessions_of
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.util import process
from lightning_wandb_xla.util.log import say

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.cli import SaveConfigCallback as _Stock
else:
    _Stock = object


def _tell_loop(*event: object) -> None:
    loop = sys.modules.get("lightning_wandb_xla.loop")  # it is loaded only by a feature that follows the training loop
    if loop:
        loop.tell(*event)


class RankMixin:
    #: Added by the entry point, and so inert unless the job has our logger.
    _is_automatic = False

    def __init__(self) -> None:
        trainer_hooks.bind_thread()

    @classmethod
    def _automatic(cls) -> Self:
        for session in list(registry.known):  # this may be the other Lightning package, imported since they began
            trainer_hooks.patches.apply_while_alive(session)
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

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        _tell_loop("on_pause")

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        _tell_loop("on_resume", trainer.global_step)

    on_train_epoch_end, on_train_epoch_start = on_validation_start, on_validation_end

    def on_validation_batch_end(self, *args: object, **kwargs: object) -> None:
        """Count the batch as progress, even if it came from no ``DataLoader``."""
        _tell_loop("on_evaluated_batch")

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


class SaveConfigMixin(_Stock):
    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        sessions = sessions_of(trainer.loggers)
        if not sessions:  # there is no run to put it in, so keep it as Lightning would
            return super().setup(trainer, pl_module, stage)
        if self.already_saved:
            return
        self.already_saved = True
        for session in sessions:
            client = session.writer_client()
            if client:
                values = _without_secrets(json.loads(self.parser.dump(self.config, format="json", skip_none=False)))
                client.try_call("put the config in the run", functools.partial(self._store, values))
        if trainer.is_global_zero:
            self.save_config(trainer, pl_module, stage)

    def _store(self, values: dict[str, object], run: Run) -> None:
        run.config.update(values, allow_val_change=True)
        name = self.config_filename
        if name == "config.yaml":  # wandb writes a file of that name itself
            name = "lightning_config.yaml"
        annotate.save_file(run, name, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def _without_secrets(value: object) -> Any:
    """Return the config without its credentials, so that it can be launched with the key in the environment."""
    if isinstance(value, dict):
        return {name: _without_secrets(item) for name, item in value.items() if not arguments.is_secret(name, item)}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return value
