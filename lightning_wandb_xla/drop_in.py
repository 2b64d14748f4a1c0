"""Puts our logger in the place of every ``WandbLogger``, for code that gives its user no name to change."""

import functools
import importlib
import multiprocessing.spawn  # noqa: F401 (it is patched)
from collections.abc import Callable, Sequence
from typing import Any

import wrapt

from lightning_wandb_xla import _factories
from lightning_wandb_xla.util.patch import FABRICS, TRAINERS, Patches

patches, _command_patches = Patches(), Patches()
#: What comes between ``python`` and the script, in a job that the command ``run`` has started.
_command: list[str] = []
_AGAIN = "The other ranks of ddp would run the script without the command run."


def install(**options: object) -> None:
    """Make each ``WandbLogger`` that is constructed from now on an ``XlaSafeWandbLogger``, in workers too.

    Args:
        **options: Arguments for each such logger, such as ``health=True``. Those that the script gives win.
    """
    _factories.default_arguments.update(options)
    patches.apply_once_imported()
    for package in TRAINERS:
        wrapt.register_post_import_hook(_follow_subclasses, f"{package}.loggers.wandb")


def _follow_subclasses(module: Any) -> None:
    """A spawned worker unpickles a subclass's logger without constructing it, so the class must be ready by then."""

    def set_state(logger: Any, state: dict[str, object]) -> None:
        if "_session" in state:
            return _rebase(type(logger)).__setstate__(logger, state)
        vars(logger).update(state)

    module.WandbLogger.__setstate__ = set_state


@patches.wrap(TRAINERS, "loggers.wandb:WandbLogger.__init__", why="After install(), it constructs our logger.")
def _construct(original: Callable[..., None], logger: Any, *args: object, **kwargs: object) -> None:
    if "_watch_model" in vars(logger):  # our constructor is calling its base class's
        return original(logger, *args, **kwargs)
    ours = _rebase(type(logger))
    if not isinstance(logger, ours):
        logger.__class__ = ours
    ours.__init__(logger, *args, **kwargs)


def _rebase(kind: type) -> Any:
    """Put our logger between the stock one and each subclass that ``kind`` is made of, and return our logger."""
    is_standalone = any(base.__module__.startswith("pytorch_lightning.") for base in kind.__mro__)
    module = importlib.import_module(".pytorch_lightning" if is_standalone else ".logger", __package__)
    ours = module.XlaSafeWandbLogger
    stock = ours.__bases__[-1]
    for base in kind.__mro__:
        if stock in base.__bases__ and base is not ours:
            base.__bases__ = tuple(ours if one is stock else one for one in base.__bases__)
    return ours


class _Installer:
    """Calls ``install`` as it is unpickled."""

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial(install, **_factories.default_arguments), ()


@patches.wrap("multiprocessing", "spawn:get_preparation_data", why="A spawned worker must call install() too.")
def _prepare_worker(original: Callable[[str], dict[str, object]], name: str) -> dict[str, object]:
    return original(name) | {__name__: _Installer()}


def run_ranks_alike(flags: list[str]) -> None:
    """Have the ranks that Lightning starts as new processes use this command too. ``flags`` come before the script."""
    _command[:] = ["-m", __package__, *flags]
    _command_patches.apply_once_imported()


@_command_patches.wrap(TRAINERS + FABRICS, "strategies.launchers.subprocess_script:_basic_subprocess_cmd", why=_AGAIN)
def _script_command(original: Callable[[], Sequence[str]]) -> list[str]:
    python, *rest = original()
    return [python, *_command, *rest]


@_command_patches.wrap(TRAINERS + FABRICS, "strategies.launchers.subprocess_script:_hydra_subprocess_cmd", why=_AGAIN)
def _hydra_command(original: Callable[..., tuple[Sequence[str], str]], local_rank: int) -> tuple[list[str], str]:
    command, folder = original(local_rank)
    return _script_command(lambda: command), folder
