"""The arguments for ``wandb.init``: checks them early, completes them, and keeps their credentials out of pickles."""

import contextlib
import difflib
import functools
import inspect
import json
import netrc
import os
import re
import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_wandb_xla.client import config as wandb_config
from lightning_wandb_xla.client import service
from lightning_wandb_xla.util import nested, redact

InitArguments = dict[str, Any]

#: Our own entry among the arguments: in a sweep, this run is not the trial's.
BESIDE_TRIAL = "beside_trial"
#: The arguments that say how a run relates to an earlier one.
_BRANCHES = ("resume", "resume_from", "fork_from")
_MODES = ("online", "offline", "disabled", "shared", "dryrun", "run")
#: wandb's settings that hold a credential, and those that do if their URL has a password.
_SECRETS = ("api_key", "azure_account_url_to_access_key", "x_extra_http_headers", "x_stats_open_metrics_http_headers")
_URLS = ("base_url", "http_proxy", "https_proxy", "x_proxies")
#: For each trial of a sweep, the id that its first logger asked for.
_first_ids: dict[str, str | None] = {}


@functools.cache
def known_names() -> list[str]:
    return list(inspect.signature(service.OWN_INIT).parameters)


def validate(given: InitArguments) -> InitArguments:
    """Return a plain copy, less what is None. Raise for what ``wandb.init`` would refuse later, in a worker."""
    for name in given.keys() - known_names():
        close = difflib.get_close_matches(name, known_names(), n=1)
        cure = f"Did you mean {close[0]!r}?" if close else f"Remove it, or pass it as config={{{name!r}: ...}}."
        raise TypeError(f"Unknown argument {name!r}: neither the logger nor wandb.init takes it. {cure}")
    init = {name: nested.resolved(value) for name, value in given.items() if value is not None}
    remember_secrets(init)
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
        path = os.fspath(init["dir"]).removeprefix("file://")
        if "://" in path:  # wandb would turn gs://b/x into a local gs:/b/x
            path = os.environ.get("WANDB_DIR", ".")
        init["dir"] = os.path.abspath(os.path.expanduser(path))
    if "config" in init:
        init["config"] = plain_copy(wandb_config.parse(init["config"]))
    return init


def plain_copy(value: Any) -> Any:
    """Return a copy of dicts and lists, with no OmegaConf value. Other values are left for wandb to convert."""
    value = nested.resolved(value)
    if type(value) is dict:
        return {key: plain_copy(item) for key, item in value.items()}
    if type(value) is list:
        return [plain_copy(item) for item in value]
    return value


def snapshot(given: InitArguments) -> InitArguments:
    """Return a copy, by which to tell later what the script has changed in place."""
    config = nested.resolved(given.get("config"))
    if not isinstance(config, str):  # a file's name
        config = wandb_config.parse(config)
    return plain_copy({**given, "config": config})


def changed_since(before: InitArguments, given: InitArguments) -> InitArguments:
    """Return the arguments that have changed, validated, and with None for one that was taken out."""

    def differs(name: str) -> bool:
        try:
            return bool([before.get(name)] != [now.get(name)])
        except (ValueError, RuntimeError):  # an array has taken another's place
            return True

    now = snapshot(given)
    names = list(filter(differs, {*before, *now}))
    return dict.fromkeys(names) | validate({name: given.get(name) for name in names})


def placed_in_sweep(init: InitArguments, open_run: str | None) -> InitArguments:
    """Mark a logger that gets a run beside its trial's. The first takes the trial's, which the sweep reads."""
    trial = os.environ.get("WANDB_RUN_ID")
    if "WANDB_SWEEP_ID" not in os.environ or not trial:
        return init
    first = _first_ids.setdefault(trial, trial if open_run == trial else init.get("id"))
    if init.get("id") in (None, first, trial):
        return init
    return {**init, BESIDE_TRIAL: True}


def named_id(init: InitArguments) -> str | None:
    """Return the id that the run will get, if anything names one."""
    ambient = os.environ.get("WANDB_RUN_ID")
    if "WANDB_SWEEP_ID" in os.environ and BESIDE_TRIAL not in init:
        return ambient
    return init.get("id", ambient)


def given_settings(init: InitArguments) -> InitArguments:
    """Return what the ``settings`` argument sets, whether it is a dict or a ``wandb.Settings``."""
    settings = nested.resolved(init.get("settings")) or {}
    if isinstance(settings, dict):
        return settings
    return {name: getattr(settings, name) for name in settings.model_fields_set}


def mode(init: InitArguments) -> str:
    chosen = init.get("mode") or given_settings(init).get("mode") or service.ambient_mode()
    return {"dryrun": "offline", "run": "online"}.get(chosen, chosen)


def is_online(init: InitArguments) -> bool:
    return mode(init) in ("online", "shared")


def complete(init: InitArguments) -> InitArguments:
    """Return what ``wandb.init`` gets."""
    full, settings = {**init, "mode": mode(init), "reinit": "create_new"}, given_settings(init)
    is_beside_trial = full.pop(BESIDE_TRIAL, False)
    may_resume = named_id(init)
    if full.get("resume") == "allow":  # the stock logger's default, which clashes with the other branches
        may_resume = full.pop("resume")
    is_chosen = any(name in full or settings.get(name) or os.environ.get(f"WANDB_{name.upper()}") for name in _BRANCHES)
    if may_resume and not is_chosen:
        full["resume"] = "allow"
    if full["mode"] == service.settings().mode and not settings.get("mode"):
        del full["mode"]  # so that it is "offline" if the user chooses that at the login prompt
    if "WANDB_SWEEP_ID" in os.environ:  # wandb would ignore these, with a warning
        full.pop("project", None)
        full.pop("entity", None)
        if not is_beside_trial:
            full.pop("id", None)
    if "config" in full:  # wandb would make text of the script's objects, and write that to its log
        full["config"] = redact.hide_in(wandb_config.as_stored(full["config"]))
    return full


# Credentials


def is_secret(name: object, value: object) -> bool:
    return bool(value) and (name in _SECRETS or (name in _URLS and "@" in str(value)))


def remember_secrets(init: InitArguments) -> Mapping[str, object]:
    """Return the credentials among the arguments. From now on those are hidden, and so is the key of a login."""
    settings = given_settings(init)
    secrets = {name: value for name, value in settings.items() if is_secret(name, value)}
    redact.remember([*nested.leaves(secrets), service.setting_in_use("api_key")])
    server = settings.get("base_url") or os.environ.get("WANDB_BASE_URL") or service.setting_in_use("base_url")
    # wandb reads this file only once it has written the config to its log.
    with contextlib.suppress(OSError, ValueError, KeyError, netrc.NetrcParseError):
        logins = netrc.netrc(os.environ.get("NETRC")).hosts
        redact.remember(logins[urllib.parse.urlsplit(server).netloc or "api.wandb.ai"][2:])
    return secrets


def strip_secrets(init: InitArguments) -> InitArguments:
    """Return the arguments without credentials, so that they may be pickled."""
    secrets, public = remember_secrets(init), dict(init)
    if secrets:
        public["settings"] = {name: value for name, value in given_settings(init).items() if name not in secrets}
    if init.get("config") and redact.known_secrets():  # a key in one of its objects shows once wandb has converted that
        stored = wandb_config.as_stored(wandb_config.parse(nested.resolved(init["config"])))
        hidden = redact.hide_in(stored)
        if hidden is not stored:
            public["config"] = hidden
    return redact.hide_in(public) | {name: init[name] for name in init.keys() & {"id", "project", "entity"}}


def _variable(key: str) -> str:
    return "LIGHTNING_WANDB_XLA_SETTINGS_" + re.sub(r"\W", "_", key)


def offer_secrets(key: str, init: InitArguments) -> None:
    """Put a logger's credentials where a spawned worker finds them, as it does ``WANDB_API_KEY``."""
    secrets = remember_secrets(init)
    if secrets:
        os.environ[_variable(key)] = json.dumps(secrets)


def withdraw_secrets(key: str) -> None:
    os.environ.pop(_variable(key), None)


def with_offered_secrets(key: str, init: InitArguments) -> InitArguments:
    """Put the credentials back into the arguments, in a worker."""
    if _variable(key) not in os.environ:
        return init
    return {**init, "settings": given_settings(init) | json.loads(os.environ[_variable(key)])}
