"""What other processes know of a run. It is plain data, with no live object and no credential."""

from typing import Any, NamedTuple

from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.upstream import wandb_config, wandb_run, wandb_service


class Handle(NamedTuple):
    """Names a run. It is small, since every pickle of the logger holds it."""

    id: str
    name: str | None
    project: str | None
    entity: str | None
    group: str | None
    url: str | None
    dir: str
    service: str | None  # None in disabled mode
    tensorboard: bool
    console: str

    @classmethod
    def of(cls, run: wandb_run.Run) -> "Handle":
        settings = run.settings
        return cls(
            id=run.id,
            name=run.name,
            project=run.project,
            entity=run.entity or None,
            group=run.group or None,
            url=credentials.hide_in(settings.run_url) if settings.mode == "online" else None,
            dir=run.dir,
            service=None if run.disabled else wandb_service.address(),
            tensorboard=bool(settings.sync_tensorboard),
            console=settings.console,
        )


class Details(NamedTuple):
    """A run's config and labels. They may change and be of any size, and so travel by the shared folder."""

    config: dict[str, Any]
    locked: list[str]  # the keys that a sweep has set
    name: str | None
    tags: list[str]
    notes: str | None

    @classmethod
    def of(cls, run: wandb_run.Run) -> "Details":
        return cls(*credentials.hide_in((*wandb_config.of_run(run), *wandb_run.labels(run))))
