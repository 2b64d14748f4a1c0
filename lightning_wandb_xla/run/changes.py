"""Applies ``wandb.init``'s arguments to a run that already exists, as far as wandb allows."""

from typing import Any

from lightning_wandb_xla.job.handle import Handle
from lightning_wandb_xla.run import options
from lightning_wandb_xla.upstream import wandb_run

_LABELS = ("name", "tags", "notes")


def apply(run: wandb_run.Run, changed: dict[str, Any]) -> None:
    for name in changed.keys() & _LABELS:
        setattr(run, name, changed[name])
    if "config" in changed:
        run.config.update(changed["config"], allow_val_change=True)


def too_late(changed: dict[str, Any], init: dict[str, Any], handle: Handle) -> list[str]:
    """The arguments that cannot be applied, and that differ from what the run was created with."""
    known = {
        **init,
        "mode": options.mode(init),
        **{name: getattr(handle, name) for name in ("id", "project", "entity")},
    }
    harmless = {*_LABELS, "config", "reinit", "allow_val_change"}
    return sorted(name for name, value in changed.items() if name not in harmless and value != known.get(name))
