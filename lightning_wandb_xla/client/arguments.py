"""Checks the arguments for ``wandb.init`` early, and completes them."""

import difflib
import functools
import inspect
import os
from collections.abc import Iterable
from typing import Any

from lightning_wandb_xla import nested
from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.upstream import wandb_config, wandb_service

#: The arguments that say how a run relates to an earlier one.
BRANCHES = ("resume", "resume_from", "fork_from")
#: Our own entry among the arguments: in a sweep, this run is not the trial's.
BESIDE_TRIAL = "beside_trial"
_MODES = ("online", "offline", "disabled", "shared", "dryrun", "run")

#: For each trial of a sweep, the id that its first logger asked for.
_first_ids: dict[str, str | None] = {}


@functools.cache
def known_names() -> list[str]:
    return list(inspect.signature(wandb_service.OWN_INIT).parameters)


def checked(given: dict[str, Any]) -> dict[str, Any]:
    """Return a plain copy, less what is None. Raises for what ``wandb.init`` would refuse later, in a worker."""
    for name in given.keys() - known_names():
        close = difflib.get_close_matches(name, known_names(), n=1)
        cure = f"Did you mean {close[0]!r}?" if close else f"Remove it, or pass it as config={{{name!r}: ...}}."
        raise TypeError(f"Unknown argument {name!r}: neither the logger nor wandb.init takes it. {cure}")
    init = {name: nested.resolved(value) for name, value in given.items() if value is not None}
    credentials.remember(init)
    credentials.remember_logins()
    if init.get("mode", "online") not in _MODES:
        raise ValueError(f"Unknown mode {init['mode']!r}. Use 'online', 'offline' or 'disabled'.")
    for name in init.keys() & {"id", "name", "project", "entity", "group", "job_type", "notes"}:
        init[name] = str(init[name])
    if "tags" in init:
        tags = [init["tags"]] if isinstance(init["tags"], str | int) else init["tags"]
        if not isinstance(tags, Iterable):
            raise ValueError(f"tags cannot be {tags!r}. Give one tag as text, or a list of them.")
        init["tags"] = [str(tag) for tag in tags]
    if "dir" in init:
        init["dir"] = local_folder(os.fspath(init["dir"]))
    if "config" in init:
        init["config"] = plain_config(wandb_config.parse(init["config"]))
    return init


def snapshot(given: dict[str, Any]) -> dict[str, Any]:
    """Return a copy, by which to tell later what the script has changed in place."""
    config = nested.resolved(given.get("config"))
    return plain_config({**given, "config": config if isinstance(config, str) else wandb_config.parse(config)})


def changed_since(before: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that have changed, checked, and with None for one that was taken out."""

    def differs(old: Any, new: Any) -> bool:
        try:
            return bool([old] != [new])
        except (ValueError, RuntimeError):  # an array has taken another's place
            return True

    now = snapshot(given)
    names = [name for name in {*before, *now} if differs(before.get(name), now.get(name))]
    return {**dict.fromkeys(names), **checked({name: given.get(name) for name in names})}


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    """A copy with no OmegaConf value and no credential. Other values are left for wandb to convert."""

    def plain(value: Any) -> Any:
        value = nested.resolved(value)
        if type(value) is dict:
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if type(value) is list else value

    return credentials.hide_in(plain(dict(config)))


def local_folder(path: str) -> str:
    """Where wandb keeps its own files. It would turn ``gs://b/x`` into a local ``gs:/b/x``."""
    path = path.removeprefix("file://")
    return os.path.abspath(os.environ.get("WANDB_DIR", ".") if "://" in path else os.path.expanduser(path))


def placed_in_sweep(init: dict[str, Any], open_run: str | None) -> dict[str, Any]:
    """Mark a logger that gets a run beside its trial's. The first takes the trial's, which the sweep reads."""
    if "WANDB_SWEEP_ID" not in os.environ or not (trial := os.environ.get("WANDB_RUN_ID")):
        return init
    first = _first_ids.setdefault(trial, trial if open_run == trial else init.get("id"))
    return init if init.get("id") in (None, first, trial) else {**init, BESIDE_TRIAL: True}


def named_id(init: dict[str, Any]) -> str | None:
    """The id that the run will get, if anything names one."""
    ambient = os.environ.get("WANDB_RUN_ID")
    return ambient if "WANDB_SWEEP_ID" in os.environ and BESIDE_TRIAL not in init else init.get("id", ambient)


def setting(init: dict[str, Any], name: str) -> Any:
    return credentials.given_settings(init).get(name)


def mode(init: dict[str, Any]) -> str:
    chosen = init.get("mode") or setting(init, "mode") or wandb_service.ambient_mode()
    return {"dryrun": "offline", "run": "online"}.get(chosen, chosen)


def continuing(init: dict[str, Any], run_id: str) -> dict[str, Any]:
    """The arguments that open a finished run again."""
    return {**{name: value for name, value in init.items() if name not in BRANCHES}, "id": run_id}


def completed(init: dict[str, Any]) -> dict[str, Any]:
    """Return what ``wandb.init`` gets."""
    full = {**init, "mode": mode(init), "reinit": "create_new"}
    full.pop(BESIDE_TRIAL, None)
    if full.get("resume") == "allow":  # the stock logger's default, which clashes with the other branches
        del full["resume"]
    chosen = any(name in full or setting(full, name) or os.environ.get(f"WANDB_{name.upper()}") for name in BRANCHES)
    if named_id(init) and full["mode"] == "online" and not chosen:  # offline, wandb would only warn about it
        full["resume"] = "allow"
    if full["mode"] == wandb_service.settings().mode and not setting(full, "mode"):
        del full["mode"]  # so that it is "offline" if the user chooses that at the login prompt
    if "WANDB_SWEEP_ID" in os.environ:  # wandb would ignore these, with a warning
        for name in ("project", "entity") if BESIDE_TRIAL in init else ("id", "project", "entity"):
            full.pop(name, None)
    return full
