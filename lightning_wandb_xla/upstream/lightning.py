"""Private names of Lightning. Each is the same in both of its packagings."""

import sys
from collections.abc import Callable
from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_wandb_xla.upstream import patches, python, xla_fsdp

# Rank


def process_rank() -> Any:
    return getattr(rank_zero_only, "rank", 0)


class _IgnoreRankWrites:
    def __setattr__(self, name: str, value: object) -> None:
        pass


def pin_rank(rank: object) -> None:
    """Set ``rank_zero_only.rank``, and keep the XLA strategies' threads from writing over it.

    That write is their modules' only use of the name.
    """
    patches.RANK_WRITE.replace(lambda original: _IgnoreRankWrites())
    rank_zero_only.rank = rank  # type: ignore[attr-defined]


def report_from_first_core(local_rank: Callable[[], int | None]) -> None:
    """Make the XLA launchers hand back the results of the host's first core, from its own copy of the Trainer.

    They ask the strategy that they were built with, which never ran: it says local rank 0 on every core, and holds
    the untrained model.
    """

    def rank(original: Any, strategy: Any) -> int:
        known = local_rank()
        return original(strategy) if known is None else known

    def collect(original: Any, launcher: Any, trainer: Any, results: Any) -> Any:
        return None if local_rank() else original(trainer.strategy.launcher, trainer, results)

    patches.LOCAL_RANK.wrap(rank)
    patches.FSDP_LOCAL_RANK.wrap(rank)
    patches.RESULTS.wrap(collect)


# Stages


def launcher_kind(strategy: Any) -> str | None:
    """``"xla"`` or ``"spawn"`` if this process only starts the cores; None if it is one of them."""
    names = {cls.__name__ for cls in type(strategy.launcher).__mro__}
    if "_XLALauncher" in names:
        return "xla"
    return "spawn" if "_MultiProcessingLauncher" in names else None


def mutes_loggers(trainer: Any) -> bool:
    """Whether the Trainer logs nothing for now: while the Tuner searches, and under ``fast_dev_run``."""
    return type(trainer.logger).__name__ == "DummyLogger"


def is_ending_an_epoch() -> bool:
    """Whether a Trainer in the calling thread has had the last batch of a pass through its data."""
    ends = (("loops.fit_loop", "on_advance_end"), ("loops.evaluation_loop", "on_run_end"))
    return any(_is_within(module, function) for module, function in ends)


def is_constructing_fabric() -> bool:
    return _is_within("fabric.fabric", "__init__")


def _is_within(module: str, function: str) -> bool:
    return any(one.f_code.co_name == function and python.module_of(one).endswith(module) for one in python.stack())


def unwrapped(model: Any) -> Any:
    """The user's own module, if Fabric has wrapped it. Its parameters have the names that the user knows.

    XLA's FSDP takes them out of that module, and then only its own wrapper has them all.
    """
    if type(model).__name__ != "_FabricModule":
        return model
    return model._forward_module if xla_fsdp.is_wrapper(model._forward_module) else model.module


def trainer_of(model: Any) -> Any:
    return getattr(model, "_trainer", None)


def checkpoint_settings(callback: Any) -> dict[str, Any]:
    names = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only", "_every_n_train_steps")
    return {name: getattr(callback, name) for name in names if hasattr(callback, name)}


# Others


def undecorated(method: Any) -> Callable[..., Any]:
    """Return a method without its ``@rank_zero_only``, whose rank may be wrong in a process that is its own job."""
    return method.__wrapped__


def forget_device_count() -> None:
    """Have Lightning count the TPU cores again, for the emulator."""
    for package in patches.FABRICS:
        if module := sys.modules.get(f"{package}.accelerators.xla"):
            module.XLAAccelerator.auto_device_count.cache_clear()
            module.XLAAccelerator.is_available.cache_clear()
