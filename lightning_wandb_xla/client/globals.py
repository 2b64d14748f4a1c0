"""``wandb.run``, ``wandb.log`` and the module's other globals.

As long as every caller is to get the same run, they are plain globals. But two threads of one process may need
different answers. Then the names are taken out of the module, and its ``__getattr__`` answers for them. The module
keeps its class, and so still pickles. Whatever is assigned later, such as a mock, wins.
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
_ABSENT = object()
#: wandb's own values, while we have replaced them.
_own: dict[str, Any] = {}
#: What we have put in their place. Empty while ``__getattr__`` answers.
_ours: dict[str, Any] = {}
_thread = threading.local()


def own_run() -> Any:
    """Return ``wandb.run`` as wandb itself set it."""
    with patching.lock():
        return _own.get("run") if _is_as_we_left_it("run") else vars(wandb).get("run")


def _is_as_we_left_it(name: str) -> bool:
    return vars(wandb).get(name, _ABSENT) is _ours.get(name, _ABSENT)


def _replace(values: dict[str, Any]) -> None:
    """Set the names to these values, and take those out of the module that have none."""
    with patching.lock():
        if not _is_as_we_left_it("run"):  # wandb has set them all since
            give_back()
        names = list(filter(_is_as_we_left_it, _NAMES)) if _own else _NAMES
        for name in names:
            _own.setdefault(name, vars(wandb).get(name))
            if name in values:
                vars(wandb)[name] = values[name]
            else:
                vars(wandb).pop(name, None)
        _ours.clear()
        _ours.update(values)


def point_at(run: Any) -> None:
    if _ours.get("run") is not run or not _is_as_we_left_it("run"):
        _replace({name: run if name == "run" else getattr(run, name) for name in _NAMES})


def answer_with(answer: Callable[[str, Any], Any]) -> None:
    """Answer each name with ``answer(name, wandb's own value)``."""

    def make(original: Any) -> Any:
        def lookup(name: str) -> Any:
            if (own := _own.get(name, _ABSENT)) is not _ABSENT:
                return answer(name, own)
            if name in vars(wandb):  # another thread has just given it back
                return vars(wandb)[name]
            if original is None:
                raise AttributeError(f"module 'wandb' has no attribute {name!r}")
            return original(name)

        return lookup

    patches.GLOBALS.replace(make)
    patches.SET_GLOBALS.wrap(_set)
    _replace({})


def on_reset(hook: Callable[[], None]) -> None:
    """Call ``hook`` once wandb has put its placeholders into the module, as it does when its global run has ended."""

    def unset(original: Any) -> None:
        give_back()
        original()
        hook()

    patches.UNSET_GLOBALS.wrap(unset)


def give_back() -> None:
    with patching.lock():
        was_reset = bool(_ours) and vars(wandb).get("run") is None  # by wandb, as it finished our run
        vars(wandb).update({name: value for name, value in _own.items() if was_reset or _is_as_we_left_it(name)})
        _own.clear()
        _ours.clear()


def unset() -> None:
    """What wandb does when its global run has ended."""
    wandb.sdk.lib.module.unset_globals()  # type: ignore[attr-defined]


@contextlib.contextmanager
def left_alone(sets_globals: bool) -> Iterator[None]:
    """Keep a run that this thread opens from becoming wandb's global one, even if to open it ``sets_globals``."""
    if sets_globals:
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
