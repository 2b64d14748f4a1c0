"""What Fabric has no hook for: our entry in its checkpoints, and the models given to ``setup_module``."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from lightning_wandb_xla.adapter import reads
from lightning_wandb_xla.adapter.holder import Logger, ours, sessions
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.run import resume
from lightning_wandb_xla.session import is_any_alive
from lightning_wandb_xla.upstream import patches


class _Launch(threading.local):
    #: The loggers that were passed to the function that this core is running.
    loggers: tuple[Logger, ...] = ()


_launch = _Launch()


def install() -> None:
    if is_any_alive():
        patches.FABRIC_SAVE.wrap(_save)
        patches.FABRIC_LOAD.wrap(_load)
        patches.FABRIC_SETUP.wrap(_setup_module)


@contextlib.contextmanager
def launched_with(arguments: list[Any]) -> Iterator[None]:
    install()
    outer, _launch.loggers = _launch.loggers, tuple(ours(arguments))
    try:
        yield
    finally:
        _launch.loggers = outer


def _loggers(fabric: Any) -> list[Logger]:
    return ours([*fabric.loggers, *_launch.loggers])


def after_setup(fabric: Any, module: Any) -> None:
    """Join the run, since with one device there may be no ``launch``, and watch the model if that was asked for."""
    for session in sessions(fabric.loggers):
        reads.install(session)
        # On several cores, `launch()` has joined already. But without a function it has also ended its stage.
        session.join(cores.strategy_core(fabric.strategy) if fabric.world_size == 1 else None)
    for logger in _loggers(fabric):
        logger._follow_model(module)


def _setup_module(original: Any, fabric: Any, *args: Any, **kwargs: Any) -> Any:
    module = original(fabric, *args, **kwargs)
    after_setup(fabric, module)
    return module


def _save(original: Any, fabric: Any, path: Any, state: Any, filter: Any = None) -> None:
    entry = resume.entry(session.handle() for session in sessions(_loggers(fabric)))
    if entry and isinstance(state, dict) and not _is_state_dict(state):
        state = {**state, **entry}
    original(fabric, path, state, filter)


def _is_state_dict(state: dict[Any, Any]) -> bool:
    """Whether it is a module's own, which would no longer load with ``strict=True`` if it had a key of ours."""
    is_weight = (isinstance(value, Tensor) or str(key).endswith("_extra_state") for key, value in state.items())
    return hasattr(state, "_metadata") or all(is_weight)


def _load(original: Any, fabric: Any, *args: Any, **kwargs: Any) -> Any:
    """Leave our entry out of what the script did not ask for, which it may take for a fault."""
    rest = original(fabric, *args, **kwargs)
    if _loggers(fabric) and isinstance(rest, dict):
        rest.pop(resume.KEY, None)
    return rest
