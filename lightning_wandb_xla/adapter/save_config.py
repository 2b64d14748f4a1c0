"""``WandbSaveConfigCallback``, less its base class."""

import json
from pathlib import Path
from typing import Any

from lightning_wandb_xla.adapter import hooks


class SaveConfigMixin:
    parser: Any
    config: Any
    config_filename: str
    already_saved: bool

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        recorders = hooks.recorders(trainer.loggers)
        if not recorders:  # there is no run to put it in, so keep it as Lightning would
            return super().setup(trainer, pl_module, stage)  # type: ignore[misc]
        if self.already_saved:
            return None
        self.already_saved = True
        for recorder in recorders:
            if (link := recorder.writer()) is not None and link.live:
                values = json.loads(self.parser.dump(self.config, format="json", skip_none=False))
                link.run.config.update(values, allow_val_change=True)
                file = Path(link.handle.dir, self.config_filename)
                if file.name == "config.yaml":  # wandb writes a file of that name itself
                    file = file.with_name("lightning_config.yaml")
                file.write_text(self.parser.dump(self.config, skip_none=False), encoding="utf-8")
                link.run.save(str(file), base_path=link.handle.dir, policy="now")
        if trainer.is_global_zero:
            self.save_config(trainer, pl_module, stage)  # type: ignore[attr-defined]
        return None
