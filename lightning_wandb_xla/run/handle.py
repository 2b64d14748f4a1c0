"""The small picklable value that names a run."""

import os
from dataclasses import dataclass
from typing import Any

from lightning_wandb_xla.upstream import wandb as upstream


@dataclass(frozen=True)
class Handle:
    """Plain data only: no live object, and no API key. ``id`` is also what a worker attaches by."""

    id: str
    name: str | None
    project: str | None
    entity: str | None
    group: str | None
    url: str | None
    dir: str
    config: dict[str, Any]
    locked: list[str]
    service: str | None  # None in disabled mode
    tensorboard: bool
    console: str

    @classmethod
    def of(cls, run: upstream.Run) -> "Handle":
        settings = run.settings
        config, locked = upstream.config_of(run)
        return cls(
            id=run.id,
            name=run.name,
            project=run.project,
            entity=run.entity or None,
            group=run.group or None,
            url=settings.run_url if settings.mode == "online" else None,
            dir=run.dir,
            config=config,
            locked=locked,
            service=None if run.disabled else os.environ.get("WANDB_SERVICE"),
            tensorboard=bool(settings.sync_tensorboard),
            console=settings.console,
        )
