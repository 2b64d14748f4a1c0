"""``wandb.run``, ``wandb.log`` and the module's other globals.

As long as every caller is to get the same run, they are plain globals. But two threads of one process may need
different answers. Then the names are taken out of the module, and its ``__getattr__`` answers for them. The module
keeps its class, and so still pickles. Whatever is assigned later, such as a mock, wins.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import wandb

from lightning_wandb_xla.util import patch

_NAMES = (
    *("run", "config", "summary", "log", "save", "use_artifact", "log_artifact", "define_metric", "alert"),
    *("mark_preempting", "log_model", "use_model", "link_model", "watch", "unwatch"),
)
_ABSENT = object()
#: wandb's own values, while we have replaced them.
_own: dict[str, object] = {}
#: What we have put in their place. Empty while ``__getattr__`` answers.
_ours: dict[str, object] = {}
#: The module's ``__getattr__``, while we answer.
_lookups: list[patch.Override] = []
_thread = threading.local()
patches = patch.Patches()


def own_run() -> "wandb.Run | None":
    """Return ``wandb.run`` as wandb itself set it."""
    with patch.lock:
        values = _own if _is_as_we_left_it("run") else vars(wandb)
        return values.get("run")  # type: ignore[return-value]


def _is_as_we_left_it(name: str) -> bool:
    return vars(wandb).get(name, _ABSENT) is _ours.get(name, _ABSENT)


def _replace(values: dict[str, object]) -> None:
    """Set the names to these values, and take those out of the module that have none."""
    with patch.lock:
        if not _is_as_we_left_it("run"):  # wandb has set them all since
            restore_globals()
        names = list(filter(_is_as_we_left_it, _NAMES)) if _own else _NAMES
        for name in names:
            _own.setdefault(name, vars(wandb).get(name))
            if name in values:
                vars(wandb)[name] = values[name]
            else:
                vars(wandb).pop(name, None)
        _ours.clear()
        _ours.update(values)


def point_at(run: "wandb.Run") -> None:
    if _ours.get("run") is not run or not _is_as_we_left_it("run"):
        _replace({"run": run} | {name: getattr(run, name) for name in _NAMES[1:]})


def answer_with(answer: Callable[[str, object], object]) -> None:
    """Answer each name with ``answer(name, wandb's own value)``."""
    original = vars(wandb).get("__getattr__")

    def look_up(name: str) -> object:
        own = _own.get(name, _ABSENT)
        if own is not _ABSENT:
            return answer(name, own)
        if name in vars(wandb):  # another thread has just restored it
            return vars(wandb)[name]
        if original is None:
            raise AttributeError(f"module 'wandb' has no attribute {name!r}")
        return original(name)

    if not _lookups:
        _lookups.append(patch.Override(wandb, "__getattr__", look_up))
    _replace({})


def stop_answering() -> None:
    """Leave the module as we found it."""
    restore_globals()
    while _lookups:
        _lookups.pop().undo()


def restore_globals() -> None:
    with patch.lock:
        vars(wandb).update({name: value for name, value in _own.items() if _is_as_we_left_it(name)})
        _own.clear()
        _ours.clear()


@contextlib.contextmanager
def without_setting_globals() -> Iterator[None]:
    """Keep a run that this thread opens from becoming wandb's global one."""
    _thread.is_opening = True
    try:
        with patches.applied():
            yield
    finally:
        _thread.is_opening = False


def is_opening() -> bool:
    return getattr(_thread, "is_opening", False)


@patches.wrap("wandb", "sdk.lib.module:set_global", why="Attaching would hand the run to the sibling thread too.")
def _set_global(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    if not is_opening():
        restore_globals()
        original(*args, **kwargs)
