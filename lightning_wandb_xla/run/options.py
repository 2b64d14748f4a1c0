"""Checks the arguments for ``wandb.init`` early, and completes them."""

import difflib
import inspect
import os
from typing import Any

import wandb

from lightning_wandb_xla.upstream import wandb as upstream

#: The arguments that say how a run relates to an earlier one.
BRANCHES = ("resume", "resume_from", "fork_from")
_KNOWN = sorted(inspect.signature(wandb.init).parameters)
_MODES = ("online", "offline", "disabled", "shared", "dryrun", "run")
_LOGIN = (
    "W&B has no API key here, and cannot ask for one. Run `wandb login` or set WANDB_API_KEY before the logger is"
    " constructed, or pass offline=True."
)


def checked(named: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Raise for what ``wandb.init`` would refuse later, in a worker. Drops arguments that are None."""
    for name in kwargs.keys() - _KNOWN:
        close = difflib.get_close_matches(name, _KNOWN, n=1)
        cure = f"Did you mean {close[0]!r}?" if close else f"Remove it, or pass it as config={{{name!r}: ...}}."
        raise TypeError(f"Unknown argument {name!r}: neither the logger nor wandb.init takes it. {cure}")
    init = {name: value for name, value in {**named, **kwargs}.items() if value is not None}
    if init.get("mode", "online") not in _MODES:
        raise ValueError(f"Unknown mode {init['mode']!r}. Use 'online', 'offline' or 'disabled'.")
    for name in init.keys() & {"id", "name", "project", "entity", "group", "job_type", "notes"}:
        init[name] = str(init[name])
    if "tags" in init:
        init["tags"] = [str(tag) for tag in ([init["tags"]] if isinstance(init["tags"], str | int) else init["tags"])]
    if "dir" in init:
        init["dir"] = local_folder(os.fspath(init["dir"]))
    if "config" in init:
        init["config"] = upstream.parse_config(init["config"])
    return init


def local_folder(path: str) -> str:
    """Where wandb keeps its own files. It would turn ``gs://b/x`` into a local ``gs:/b/x``."""
    path = path.removeprefix("file://")
    return os.path.abspath(os.environ.get("WANDB_DIR", ".") if "://" in path else os.path.expanduser(path))


def named_id(init: dict[str, Any]) -> str | None:
    """The id that the run will get, if anything names one. A sweep's wins."""
    ambient = os.environ.get("WANDB_RUN_ID")
    return ambient if "WANDB_SWEEP_ID" in os.environ else init.get("id", ambient)


def _setting(init: dict[str, Any], name: str) -> Any:
    settings = init.get("settings") or {}
    if isinstance(settings, dict):
        return settings.get(name)
    return getattr(settings, name) if name in settings.model_fields_set else None


def mode(init: dict[str, Any]) -> str:
    # wandb reads the environment once a process, so a later logger would get the first one's mode.
    chosen = init.get("mode") or _setting(init, "mode") or os.environ.get("WANDB_MODE") or upstream.ambient_mode()
    return {"dryrun": "offline", "run": "online"}.get(chosen, chosen)


def check_login(init: dict[str, Any]) -> None:
    """Ask for the key now, where a prompt can be answered and an error costs nothing."""
    if mode(init) in ("online", "shared") and not _setting(init, "api_key"):
        try:
            upstream.login(_setting(init, "base_url"))
        except wandb.errors.UsageError as error:
            raise wandb.errors.UsageError(f"{_LOGIN} ({error})") from None


def completed(init: dict[str, Any]) -> dict[str, Any]:
    init = {**init, "mode": mode(init), "reinit": "create_new"}
    chosen = any(name in init or _setting(init, name) or os.environ.get(f"WANDB_{name.upper()}") for name in BRANCHES)
    if named_id(init) and init["mode"] == "online" and not chosen:  # offline, wandb would only warn about it
        init["resume"] = "allow"
    if "WANDB_SWEEP_ID" in os.environ:
        return {name: value for name, value in init.items() if name not in ("id", "project", "entity")}
    return init


def without_key(init: dict[str, Any]) -> dict[str, Any]:
    """The arguments as they may be pickled."""
    if not _setting(init, "api_key"):
        return init
    settings = init["settings"]
    names = settings if isinstance(settings, dict) else settings.model_fields_set
    return {**init, "settings": {name: _setting(init, name) for name in names if name != "api_key"}}
