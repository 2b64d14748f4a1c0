"""Private names of torch-xla's counters. They are the process's, and 0 where XLA has not started."""

from lightning_wandb_xla.upstream import xla, xla_tensors
from lightning_wandb_xla.upstream.xla import native

#: Counts the calls of ``item``, also those inside other operations.
ITEM = "aten::_local_scalar_dense"


def count(name: str) -> int:
    return (native()._xla_counter_value(name) or 0) if xla.runtime() else 0


def compiles() -> int:
    return count("UncachedCompile")


def graphs() -> int:
    """Return how many graphs have been started."""
    return compiles() + count("CachedCompile")


def compiles_begun_and_ended() -> tuple[int, int]:
    """Compare only how the two change: under SPMD, a read of a sharded tensor raises the second alone."""
    return compiles(), count("CreateCompileHandles")


def fallbacks() -> dict[str, int]:
    """How often each operation has run on the CPU in XLA's place. ``item`` is one to XLA, and a read to us."""
    names = native()._get_executed_fallback_ops() if xla.runtime() else ()
    return {name: count(name) for name in names if name != ITEM}


def reads() -> int:
    """The transfers from the device, less our deferred ones. It may be too low while one of those runs.

    It copies XLA's last thousand samples, which takes about a millisecond.
    """
    found = native()._xla_metric_data("TransferFromDeviceTime") if xla.runtime() else None
    return (found[0] if found else 0) - xla_tensors.deferred_reads()
