"""Private names of wandb's config."""

import json
import os
from collections.abc import Callable

import wandb
from wandb.sdk.wandb_config import Config

from lightning_wandb_xla.client.service import sdk
from lightning_wandb_xla.util import redact


def parse(config: object) -> dict[str, object]:
    return dict(sdk.wandb_helper.parse_config(config or {}))


def as_stored(config: dict[str, object]) -> dict[str, object]:
    """Convert the values as ``wandb.init`` does. Artifacts stay as they are."""
    return Config()._sanitize_dict(config, allow_val_change=True, ignore_keys=set())


def of_sweep() -> dict[str, object]:
    """Return the values that a sweep's agent has chosen for this trial."""
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    return (path and sdk.lib.config_util.dict_from_config_file(path)) or {}


def contents(config: Config) -> tuple[dict[str, object], list[str]]:
    """Return the values as plain data with no credential, and the keys that a sweep has locked."""
    values = {key: value for key, value in dict(config._items).items() if key != "_wandb"}
    text = wandb.util.json_dumps_safer(values, skipkeys=True)  # a disabled run keeps what any other refuses
    return json.loads(redact.hide(text)), [key for key in config._locked if key in values]


def fill(config: Config, values: dict[str, object], locked: list[str]) -> None:
    config._update(values, allow_val_change=True, ignore_locked=True)
    config.merge_locked({key: values[key] for key in locked}, user="sweep", _allow_val_change=True)


def detached(
    run_id: str | None, values: dict[str, object], locked: list[str], on_change: Callable[[dict[str, object]], object]
) -> Config:
    """Return a ``wandb.config`` that no run holds."""
    config = Config()
    fill(config, values, locked)
    config._set_artifact_callback(lambda key, value: value)
    config._set_callback(lambda key=None, val=None, data=None: on_change({key: val} if data is None else data))
    make_picklable(config, run_id)
    return config


def make_picklable(config: Config, run_id: str | None) -> None:
    """Let a config be pickled and deep-copied, since a model that keeps one is pickled to reach its workers."""
    object.__setattr__(config, "__reduce_ex__", lambda protocol: (copy_of, (run_id, *contents(config))))


def copy_of(run_id: str | None, values: dict[str, object], locked: list[str]) -> Config:
    """Return an unpickled config. A write to it reaches the run, wherever that is ``wandb.run``."""

    def on_change(values: dict[str, object]) -> None:
        if wandb.run is not None and run_id in (None, wandb.run.id):
            wandb.run.config.update(values, allow_val_change=True)

    return detached(run_id, values, locked, on_change)


# Users' checkpoints name it so. The package's __init__ keeps that name importable.
copy_of.__module__ = "lightning_wandb_xla.upstream.wandb_config"
