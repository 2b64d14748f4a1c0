"""The implementation of ``WandbSaveConfigCallback``, shared by both Lightning packages."""

import functools
import json
from typing import TYPE_CHECKING, Any

import yaml

from lightning_wandb_xla.client import annotate, arguments
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.session.holder import sessions_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.cli import SaveConfigCallback as _Stock
else:
    _Stock = object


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
            if client is not None:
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
