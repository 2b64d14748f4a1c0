"""Makes ``rank_zero_only.rank`` follow the calling thread, in a process that has several cores."""

import operator
from collections.abc import Callable
from typing import Any

from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import lightning, lightning_loaders, python, xla


class ThreadRank:
    """Acts as the calling thread's ordinal. It is no ``int`` subclass, since C code would read a stale value."""

    def __index__(self) -> int:
        """A thread that belongs to no core, since it was started before we came, gets the process's lowest rank."""
        core = cores.thread_core()
        return min(cores.seen, default=0) if core is None else core.ordinal

    __int__ = __index__

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def _forward(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, int(self))
    return lambda self, *args: function(int(self), *args)


for _function in (bool, float, hash, str, repr, format, abs):
    setattr(ThreadRank, f"__{_function.__name__}__", _forward(_function))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg"):
    setattr(ThreadRank, f"__{_name}__", _forward(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(ThreadRank, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))
    setattr(ThreadRank, f"__r{_name}__", _forward(getattr(operator, f"__{_name}__"), reflected=True))


def bind() -> None:
    """Bind the rank if the caller is a PJRT thread. Elsewhere Lightning's own is right."""
    core = cores.thread_core()
    if core is None or cores.is_helper_process():
        return
    if xla.runtime().addressable_device_count() > 1:
        lightning.pin_rank(ThreadRank())
        lightning_loaders.share_between_threads()
        python.fork_in_turn()
    else:
        lightning.pin_rank(core.ordinal)
    lightning.report_from_first_core(_local_rank)


def _local_rank() -> int | None:
    core = cores.thread_core()
    return None if core is None else core.local
