"""``wandb.run``, ``wandb.log`` and the module's other globals.

Two threads of one process may need different answers, so the names are taken out of the module, and its ``__getattr__``
answers for them. The module keeps its class, and so still pickles. Whatever is assigned later, such as a mock, wins.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import wandb

from lightning_wandb_xla.upstream import patches, patching

_NAMES = (
    *("run", "config", "summary", "log", "save", "use_artifact", "log_artifact", "define_metric", "alert"),
    *("mark_preempting", "log_model", "use_model", "link_model", "watch", "unwatch"),
)
#: wandb's own values, while they are out of the module.
_taken: dict[str, Any] = {}
_thread = threading.local()


def own_run() -> Any:
    """``wandb.run`` as wandb itself set it."""
    return vars(wandb).get("run", _taken.get("run"))


def take(answer: Callable[[str, Any], Any]) -> None:
    """Answer each name with ``answer(name, wandb's own value)``."""

    def make(original: Any) -> Any:
        def lookup(name: str) -> Any:
            if (own := _taken.get(name, _taken)) is not _taken:
                return answer(name, own)
            if name in vars(wandb):  # another thread has just given it back
                return vars(wandb)[name]
            if original is None:
                raise AttributeError(f"module 'wandb' has no attribute {name!r}")
            return original(name)

        return lookup

    patches.GLOBALS.replace(make)
    patches.SET_GLOBALS.wrap(_set)
    with patching.lock():
        for name in () if _taken else _NAMES:
            _taken[name] = vars(wandb)[name]
            del vars(wandb)[name]


def on_reset(hook: Callable[[], None]) -> None:
    """Call ``hook`` once wandb has put its placeholders into the module, as it does when its global run has ended."""

    def unset(original: Any) -> None:
        give_back()
        original()
        hook()

    patches.UNSET_GLOBALS.wrap(unset)


def give_back() -> None:
    with patching.lock():
        for name, value in _taken.items():
            vars(wandb).setdefault(name, value)
        _taken.clear()


def unset() -> None:
    """What wandb does when its global run has ended."""
    wandb.sdk.lib.module.unset_globals()  # type: ignore[attr-defined]


@contextlib.contextmanager
def left_alone() -> Iterator[None]:
    """A run that this thread creates or attaches to in the block does not become wandb's global one."""
    patches.SET_GLOBALS.wrap(_set)
    _thread.is_opening = True
    try:
        yield
    finally:
        _thread.is_opening = False


def is_opening() -> bool:
    return getattr(_thread, "is_opening", False)


def _set(original: Any, *args: Any, **kwargs: Any) -> None:
    if not is_opening():
        give_back()
        original(*args, **kwargs)
