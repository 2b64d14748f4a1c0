"""``WandbSaveConfigCallback``, less its base class."""

import functools
import json
from pathlib import Path
from typing import Any

import yaml

from lightning_wandb_xla.adapter import holder
from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.session import Role


class SaveConfigMixin:
    parser: Any
    config: Any
    config_filename: str
    already_saved: bool

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        sessions = holder.sessions(trainer.loggers)
        if not sessions:  # there is no run to put it in, so keep it as Lightning would
            return super().setup(trainer, pl_module, stage)  # type: ignore[misc]
        if self.already_saved:
            return None
        self.already_saved = True
        for session in sessions:
            if session.role() is Role.WRITER:
                values = _public(json.loads(self.parser.dump(self.config, format="json", skip_none=False)))
                session.call("put the config in the run", functools.partial(self._store, values))
        if trainer.is_global_zero:
            self.save_config(trainer, pl_module, stage)  # type: ignore[attr-defined]
        return None

    def _store(self, values: dict[str, Any], run: Any) -> None:
        run.config.update(values, allow_val_change=True)
        file = Path(run.dir, self.config_filename)
        if file.name == "config.yaml":  # wandb writes a file of that name itself
            file = file.with_name("lightning_config.yaml")
        file.write_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), encoding="utf-8")
        run.save(str(file), base_path=run.dir, policy="now")


def _public(value: Any) -> Any:
    """Return the config without its credentials, so that it can be launched with the key in the environment."""
    if isinstance(value, dict):
        return {name: _public(item) for name, item in value.items() if not credentials.is_secret(name, item)}
    return [_public(item) for item in value] if isinstance(value, list) else credentials.hide_in(value)
