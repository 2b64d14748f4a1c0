"""Looks into values of any kind. It has the one walk over nested containers."""

import collections
import contextlib
import dataclasses
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

_SEQUENCES = (list, set, frozenset, collections.deque)


def map_leaves(value: object, function: Callable[[Any], object]) -> Any:
    """Return a copy made of plain dicts, lists and tuples, with ``function`` applied to all else that it holds.

    >>> map_leaves(collections.OrderedDict(a=(1, {2})), str)
    {'a': ('1', ['2'])}
    """
    if type(value).__name__ in ("float", "int", "Tensor"):  # most of what is logged, and the tests below are slow
        return function(value)
    value = resolved(value)
    if isinstance(value, Mapping):
        return {key: map_leaves(item, function) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map_leaves(item, function) for item in value)
    if isinstance(value, _SEQUENCES):
        return [map_leaves(item, function) for item in value]
    # wandb's own dataclasses, such as a chart, mean more to it than their fields do.
    if dataclasses.is_dataclass(type(value)) and not type(value).__module__.startswith("wandb."):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]  # type: ignore[arg-type]
        return {name: map_leaves(getattr(value, name), function) for name in names}
    return function(value)


def leaves(value: object) -> list[object]:
    found: list[object] = []
    map_leaves(value, found.append)
    return found


def resolved(value: Any) -> Any:
    """Return an OmegaConf container as plain data, with its interpolations filled in, and anything else as it is."""
    if type(value).__name__ not in ("DictConfig", "ListConfig") or not type(value).__module__.startswith("omegaconf."):
        return value
    omegaconf = sys.modules["omegaconf"]
    try:
        return omegaconf.OmegaConf.to_container(value, resolve=True)
    except omegaconf.errors.OmegaConfBaseException:  # the script may never read the one value that is wrong
        plain = omegaconf.OmegaConf.to_container(value)
        keys = list(plain) if isinstance(plain, dict) else range(len(plain))
        for key in keys:
            with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):
                plain[key] = resolved(value[key])
        return plain


def checksum(value: object) -> int:
    """Return a short name for plain data, which is the same in each process."""
    return zlib.crc32(ascii(value).encode())


def is_a(value: object, *class_names: str) -> bool:
    """``isinstance``, for classes of libraries that we do not import."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)
