"""The run that the script gets: wandb's own object, whose class we swap for a subclass while a logger manages it."""

import contextlib
import copyreg
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

_TARGET = "_lightning_wandb_xla"
_METHODS = ("log", "watch", "unwatch", "finish")


class Target(Protocol):
    """Takes the calls of a managed run."""

    def log(self, data: Mapping[str, Any], step: Any = None, commit: bool | None = None) -> None:
        """Log a row, in its place among the logger's."""

    def watch(self, *args: Any, **kwargs: Any) -> None:
        """Watch with our own code, since wandb's runs graphs on one core alone."""

    def unwatch(self, models: Any = None) -> None: ...

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """Finish the run only in the right process, since a worker that did would hang the launcher."""


def manage(run: Any, target: Target) -> None:
    for name in _METHODS:  # an older release's disabled run has its own
        if run._interface is None:
            vars(run).pop(name, None)
    vars(run)[_TARGET] = target
    object.__setattr__(run, "__class__", _managed(wandbs_class(run), is_disabled=run._interface is None))


def release(run: Any) -> None:
    """Undo ``manage``, for a run that stays open."""
    vars(run).pop(_TARGET, None)
    object.__setattr__(run, "__class__", wandbs_class(run))


def wandbs_class(run: Any) -> Any:
    return getattr(type(run), "_wandbs_class", type(run))


@functools.cache
def _managed(base: Any, is_disabled: bool) -> type:
    def redirect(name: str, ours: str, parameters: tuple[str, ...] | None) -> Callable[..., Any]:
        @functools.wraps(getattr(base, name))
        def method(run: Any, *args: Any, **kwargs: Any) -> Any:
            is_known = parameters is None or (len(args) <= len(parameters) and kwargs.keys() <= set(parameters))
            if (target := vars(run).get(_TARGET)) is not None and is_known:
                return getattr(target, ours)(*args, **kwargs)
            return getattr(base, name)(run, *args, **kwargs)  # a later release may have further arguments

        return method

    def reduce(run: Any, protocol: int) -> tuple[Any, ...]:
        return copyreg._reconstructor, (base, object, None), base.__getstate__(run)  # type: ignore[attr-defined]

    # Every way of finishing a real run goes through `_finish`.
    finish = "finish" if is_disabled else "_finish"
    methods = {
        "log": redirect("log", "log", ("data", "step", "commit")),
        "watch": redirect("watch", "watch", None),
        "unwatch": redirect("unwatch", "unwatch", None),
        finish: redirect(finish, "finish", ("exit_code", "quiet")),
    }
    return type(base.__name__, (base,), {**methods, "__reduce_ex__": reduce, "_wandbs_class": base})


def forward(run: Any, stand_in: Any) -> None:
    """Have a finished run, its summary and its config pass each use on to a stand-in, which can open the run again."""
    for name in ("summary", "config"):
        with contextlib.suppress(TypeError):  # a disabled run's summary is a plain dict, and nothing is lost with it
            _forward(getattr(run, name), functools.partial(getattr, stand_in, name))
    vars(run)["stand_in"] = stand_in
    _forward(run, lambda: stand_in)


def _forward(held: Any, target: Callable[[], Any]) -> None:
    base: Any = type(held)

    def get(self: Any, name: str) -> Any:
        is_public = not name.startswith("_") and name != "stand_in"
        return getattr(target(), name) if is_public else base.__getattribute__(self, name)

    def call(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(target(), name)(*args)

    special = ("__setattr__", "__getitem__", "__setitem__", "__delitem__", "__contains__")
    methods = {name: call(name) for name in special if hasattr(base, name)}
    object.__setattr__(held, "__class__", type(base.__name__, (base,), {**methods, "__getattribute__": get}))
