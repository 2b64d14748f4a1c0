"""Hides credentials in text. It is used where text leaves us: to wandb, the shared folder, a pickle or a file."""

import functools
import os
import re
from collections.abc import Iterable
from typing import Any

HIDDEN = "<hidden>"
#: A shorter text may be an ordinary word of the user's, and is no key.
_SHORTEST = 16
#: So many characters in a row are taken for a part of a key.
_SHORTEST_PART = 8
#: Colours, movements of the cursor, links and titles.
_TERMINAL_CODES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[@-_])")

_known: set[str] = set()


def remember(secrets: Iterable[object]) -> None:
    """Hide these from now on."""
    _known.update(secret for secret in secrets if isinstance(secret, str) and len(secret) >= _SHORTEST)


def known_secrets() -> list[str]:
    remember([os.environ.get("WANDB_API_KEY")])
    return list(_known)


def hide(text: str) -> str:
    if len(text) >= _SHORTEST:
        for secret in known_secrets():
            text = text.replace(secret, HIDDEN)
    return text


def hide_in_output(text: str) -> str:
    """Return text for a terminal without its codes, and without keys, even where it has folded or cut them."""
    text = hide(_TERMINAL_CODES.sub("", text))
    for secret in known_secrets():
        if re.fullmatch(r"[\w-]+", secret):  # a part of a URL is no secret
            text = _parts_of(secret).sub(HIDDEN, text)
    return text


@functools.cache
def _parts_of(key: str) -> re.Pattern[str]:
    """Match the key with line ends and a table's borders in it, or else its longest part that stands in one piece."""
    patterns = [r"[\s|\u2500-\u257f]*".join(key)]
    random = re.sub(r"^wandb_v\d+_", "", key)
    for end in range(_SHORTEST_PART, len(random) + 1):
        patterns.append(f"{random[end - _SHORTEST_PART : end]}[{re.escape(random[end - 1 :])}]*")
    return re.compile("|".join(patterns))


def hide_in(value: Any) -> Any:
    """Hide keys in text and in plain containers. What holds no key is returned as the very same object.

    Containers take the same object to be equal without asking it, so no method of the script's values is called.
    """
    if isinstance(value, str):
        hidden = hide(value)
        if hidden != value:
            return hidden
    elif isinstance(value, dict):
        items = {name: hide_in(item) for name, item in value.items()}
        if items != dict(value):
            return items
    elif isinstance(value, list | tuple):
        members = [hide_in(item) for item in value]
        if members != list(value):
            return members if isinstance(value, list) else tuple(members)
    return value
