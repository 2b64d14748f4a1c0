"""Keeps credentials out of all that we write: a run's config and files, pickles, the shared folder and reports.

A credential that was given in ``settings=`` reaches a spawned worker in its environment, as ``WANDB_API_KEY`` would.
"""

import contextlib
import functools
import json
import netrc
import operator
import os
import re
from typing import Any

from lightning_wandb_xla import nested
from lightning_wandb_xla.upstream import wandb_config, wandb_service

HIDDEN = "<hidden>"
#: wandb's settings that hold a credential, and those that do if their URL has a password.
_SECRETS = ("api_key", "azure_account_url_to_access_key", "x_extra_http_headers", "x_stats_open_metrics_http_headers")
_URLS = ("base_url", "http_proxy", "https_proxy", "x_proxies")
#: A shorter text may be an ordinary word of the user's, and is no key.
_SHORTEST = 16

#: So many characters in a row are taken for a part of a key.
_SHORTEST_PART = 8
#: Colours, movements of the cursor, links and titles.
_TERMINAL_CODES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[@-_])")

_known: set[str] = set()


def is_secret(name: object, value: Any) -> bool:
    return bool(value) and (name in _SECRETS or (name in _URLS and "@" in str(value)))


def given_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return what ``wandb.init``'s ``settings`` argument sets, whether it is a dict or a ``wandb.Settings``."""
    settings = nested.resolved(arguments.get("settings")) or {}
    if isinstance(settings, dict):
        return settings
    return {name: getattr(settings, name) for name in settings.model_fields_set}


def remember(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the credentials among ``wandb.init``'s arguments. From now on ``hide`` knows them."""
    secrets = {name: value for name, value in given_settings(arguments).items() if is_secret(name, value)}
    _known.update(text for text in nested.leaves(secrets) if isinstance(text, str))
    return secrets


def remember_logins() -> None:
    """Learn the keys in ``~/.netrc``, which wandb reads only once it has written the config to its log."""
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        _known.update(password for _, _, password in netrc.netrc(os.environ.get("NETRC")).hosts.values() if password)


def without(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return ``wandb.init``'s arguments without credentials, so that they may be pickled."""
    if secrets := remember(arguments):
        public = {name: value for name, value in given_settings(arguments).items() if name not in secrets}
        arguments = {**arguments, "settings": public}
    if arguments.get("config") and _secrets():  # its objects may hold a key, which shows once wandb has converted them
        stored = wandb_config.as_stored(wandb_config.parse(nested.resolved(arguments["config"])))
        if (hidden := hide_in(stored)) is not stored:
            arguments = {**arguments, "config": hidden}
    return {name: value if name == "settings" else hide_in(value) for name, value in arguments.items()}


def _secrets() -> list[str]:
    _known.update(filter(None, (os.environ.get("WANDB_API_KEY"), wandb_service.key_in_use())))
    return [secret for secret in list(_known) if len(secret) >= _SHORTEST]


def hide(text: str) -> str:
    for secret in _secrets() if len(text) >= _SHORTEST else ():
        text = text.replace(secret, HIDDEN)
    return text


def hide_in_output(text: str) -> str:
    """Return text for a terminal without its codes, and without keys, even where it has folded or cut them."""
    text = hide(_TERMINAL_CODES.sub("", text))
    for secret in _secrets() if len(text) >= _SHORTEST_PART else ():
        if re.fullmatch(r"[\w-]+", secret):  # a part of a URL is no secret
            text = _parts_of(secret).sub(HIDDEN, text)
    return text


@functools.cache
def _parts_of(key: str) -> re.Pattern[str]:
    """Match the key with line ends and a table's borders in it, or else its longest part that stands in one piece."""
    folded = r"[\s|\u2500-\u257f]*".join(key)
    random = re.sub(r"^wandb_v\d+_", "", key)
    parts = []
    for start in range(len(random) - _SHORTEST_PART + 1):
        rest = random[start + _SHORTEST_PART :]
        parts.append(random[start : start + _SHORTEST_PART] + (f"[{re.escape(rest)}]*" if rest else ""))
    return re.compile("|".join([folded, *parts]))


def hide_in(value: Any) -> Any:
    """Hide keys in text and in plain containers. Any other object is left alone until wandb has made text of it."""
    if isinstance(value, str):
        hidden = hide(value)
        return value if hidden == value else hidden
    if isinstance(value, dict):
        items = {name: hide_in(item) for name, item in value.items()}
        return value if all(map(operator.is_, items.values(), value.values())) else items
    if isinstance(value, list | tuple):
        hiddens = [hide_in(item) for item in value]
        if not all(map(operator.is_, hiddens, value)):  # else it keeps its type
            return hiddens if isinstance(value, list) else tuple(hiddens)
    return value


def _variable(key: str) -> str:
    return "LIGHTNING_WANDB_XLA_SETTINGS_" + re.sub(r"\W", "_", key)


def offer_to_workers(key: str, arguments: dict[str, Any]) -> None:
    if secrets := remember(arguments):
        os.environ[_variable(key)] = json.dumps(secrets)


def withdraw(key: str) -> None:
    os.environ.pop(_variable(key), None)


def received(key: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Put the credentials back into the arguments, in a worker."""
    secrets = json.loads(os.environ.get(_variable(key), "{}"))
    return {**arguments, "settings": {**given_settings(arguments), **secrets}} if secrets else arguments
