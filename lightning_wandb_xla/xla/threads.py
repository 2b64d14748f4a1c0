"""Mends what goes wrong in an XLA worker, where each rank is a PJRT thread and a process may have several.

The patches stay until the worker exits.
"""

import collections
import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

from lightning_utilities.core.rank_zero import rank_zero_only
from torch import nn

from lightning_wandb_xla.rank import SINGLE_RANK, is_helper_process, seen_threads, thread_key, thread_rank
from lightning_wandb_xla.util import threads, xla
from lightning_wandb_xla.util.patch import FABRICS, TRAINERS, Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

patches = Patches()
#: For a process that has several ranks.
sibling_patches = Patches()
_lock = threads.new_lock()
_forking = threads.new_lock()


def bind() -> None:
    """Make ``rank_zero_only.rank`` follow the caller, if that is a PJRT thread. Elsewhere Lightning's own is right."""
    rank = thread_rank()
    if rank is None or is_helper_process():
        return
    patches.apply()
    if xla.runtime().addressable_device_count() > 1:
        sibling_patches.apply()
        rank_zero_only.rank = ThreadRank()  # type: ignore[attr-defined]
    else:
        rank_zero_only.rank = rank.global_rank  # type: ignore[attr-defined]


# The rank


class ThreadRank:
    """Acts as the calling thread's global rank. It is no ``int`` subclass, since C code would read a stale value."""

    def __index__(self) -> int:
        """A thread that has no rank, since it was started before we came, gets the process's lowest."""
        rank = thread_rank()
        return min(seen_threads, default=0) if rank is None else rank.global_rank

    __int__ = __index__

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def _forward(name: str, function: Callable[..., object]) -> None:
    """Give ``ThreadRank`` a special method and its reflected form, which Python uses for arithmetic alone."""
    setattr(ThreadRank, f"__{name}__", lambda self, *args: function(int(self), *args))
    setattr(ThreadRank, f"__r{name}__", lambda self, other: function(other, int(self)))


for _function in (bool, float, hash, str, repr, format, abs):
    _forward(_function.__name__, _function)
for _name in (
    "eq", "ne", "lt", "le", "gt", "ge", "neg",
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor",
):  # fmt: skip
    _forward(_name, getattr(operator, f"__{_name}__"))

_OVERWRITES = "Each PJRT thread overwrites its sibling's rank."
_NEVER_RAN = "The main process asks a strategy that never ran, and gets any core's results."


@patches.wrap(TRAINERS + FABRICS, "strategies.xla:rank_zero_only", why=_OVERWRITES)
@patches.wrap(FABRICS, "strategies.xla_fsdp:rank_zero_only", why=_OVERWRITES)
def _absorb_rank(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Those modules use the name only to set its ``rank``, which now lands on the wrapper."""
    return original(*args, **kwargs)


@patches.wrap(TRAINERS + FABRICS, "strategies.xla:XLAStrategy.local_rank", why=_NEVER_RAN)
@patches.wrap(FABRICS, "strategies.xla_fsdp:XLAFSDPStrategy.local_rank", why=_NEVER_RAN)
def _local_rank(original: Callable[[object], int], strategy: object) -> int:
    rank = thread_rank()
    return original(strategy) if rank is None else rank.local_rank


@patches.wrap(
    TRAINERS,
    "strategies.launchers.xla:_XLALauncher._collect_rank_zero_results",
    why="With PJRT threads, the main process gets untrained weights.",
)
def _collect_results(original: Callable[..., object], launcher: object, trainer: "Trainer", results: object) -> object:
    """Hand back the results of the host's first rank, from its own copy of the Trainer."""
    if (thread_rank() or SINGLE_RANK).local_rank:
        return None
    return original(trainer.strategy.launcher, trainer, results)


# What sibling threads do at the same time

_TOGETHER = "Two PJRT threads fail at random when they build their DataLoaders together."
_builders: collections.Counter[type] = collections.Counter()
_replaced: dict[type, ExitStack] = collections.defaultdict(ExitStack)


@sibling_patches.wrap(TRAINERS, "trainer.connectors.data_connector:_replace_dunder_methods", why=_TOGETHER)
@sibling_patches.wrap(FABRICS, "fabric:_replace_dunder_methods", why=_TOGETHER)
@contextlib.contextmanager
def _share_replaced_methods(
    original: Callable[..., AbstractContextManager[None]], base: type, *args: object
) -> Iterator[None]:
    """Let the first thread in wrap the loader's class, as Lightning does to build one, and the last out restore it.

    Taking turns would hang a hook that has a collective.
    """
    with _lock:
        if not _builders[base]:
            _replaced[base].enter_context(original(base, *args))
        _builders[base] += 1
    try:
        yield
    finally:
        with _lock:
            _builders[base] -= 1
            if not _builders[base]:
                _replaced[base].close()


@sibling_patches.wrap(
    "os",
    ":fork",
    why="From Python 3.12, filelock fails forks that overlap, and the core then waits for its DataLoader for ever.",
)
def _fork_in_turn(original: Callable[[], int]) -> int:
    with _forking:
        return original()


_owners: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def claim(model: nn.Module) -> None:
    """Refuse a model object that two PJRT threads share. XLA fails on that at random, and never says why."""
    rank = thread_key()
    with _lock:
        for module in model.modules():
            has_weights = list(module.parameters(recurse=False))
            if has_weights and _owners.setdefault(module, rank) != rank:
                raise RuntimeError(
                    f"Cores {_owners[module]} and {rank} are threads of one process, and share one"
                    f" {type(module).__name__} object: it is a global, a closure or a launcher argument. Each core"
                    " moves it to its own device. Build the model inside the function that each core runs, or start"
                    " that function with `model = copy.deepcopy(model)`."
                )
