"""Private names of wandb's config. Users' checkpoints may name ``copy_of``, so it has to stay where it is."""

import json
import os
from collections.abc import Callable
from typing import Any

import wandb

_sdk: Any = wandb.sdk  # type: ignore[attr-defined]


def parse(config: Any) -> dict[str, Any]:
    return dict(_sdk.wandb_helper.parse_config(config or {}))


def as_stored(config: dict[str, Any]) -> dict[str, Any]:
    """Convert the values as ``wandb.init`` does. Artifacts stay as they are."""
    return _sdk.wandb_config.Config()._sanitize_dict(config, allow_val_change=True, ignore_keys=set())


def clean_updates(run: Any, clean: Callable[[Any], Any]) -> None:
    """Have each change go through ``clean``, once wandb has converted it and before wandb logs or sends it."""
    run._config._set_callback(lambda key=None, val=None, data=None: run._config_callback(key, clean(val), clean(data)))


def of_sweep() -> dict[str, Any]:
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    return (_sdk.lib.config_util.dict_from_config_file(path) or {}) if path else {}


def of_run(run: Any) -> tuple[dict[str, Any], list[str]]:
    """The values, and the keys that a sweep has locked. ``run.config`` would attach in a forked child."""
    return _contents(run._config)


def _contents(config: Any) -> tuple[dict[str, Any], list[str]]:
    values = {key: value for key, value in dict(config._items).items() if key != "_wandb"}
    return json.loads(wandb.util.json_dumps_safer(values)), [key for key in config._locked if key in values]


def fill(config: Any, values: dict[str, Any], locked: list[str]) -> None:
    config._update(values, allow_val_change=True, ignore_locked=True)
    config.merge_locked({key: values[key] for key in locked}, user="sweep", _allow_val_change=True)


def detached(values: dict[str, Any], locked: list[str], changed: Callable[[dict[str, Any]], None]) -> Any:
    """A ``wandb.config`` that belongs to no run."""
    config: Any = _sdk.wandb_config.Config()
    fill(config, values, locked)
    config._set_artifact_callback(lambda key, value: value)
    config._set_callback(lambda key=None, val=None, data=None: changed({key: val} if data is None else data))
    return config


def make_picklable(config: Any, run_id: str | None, clean: Callable[[Any], Any] = lambda values: values) -> None:
    """Let a config be pickled and deep-copied, since a model that keeps one is pickled to reach its workers."""

    def reduce(protocol: int) -> tuple[Any, ...]:
        return copy_of, (run_id, *clean(_contents(config)))

    object.__setattr__(config, "__reduce_ex__", reduce)


def copy_of(run_id: str | None, values: dict[str, Any], locked: list[str]) -> Any:
    """Return an unpickled config. A write to it reaches the run, wherever that is ``wandb.run``."""

    def changed(values: dict[str, Any]) -> None:
        if wandb.run is not None and run_id in (None, wandb.run.id):
            wandb.run.config.update(values, allow_val_change=True)

    config = detached(values, locked, changed)
    make_picklable(config, run_id)
    return config
