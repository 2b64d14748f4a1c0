"""torch-xla's counters, which are those of the whole process. Their names are private."""

from lightning_wandb_xla.util.xla import native
from lightning_wandb_xla.xla import api

#: Counts the calls of ``item``, also those inside other operations.
ITEM = "aten::_local_scalar_dense"


def count(name: str) -> int:
    return native()._xla_counter_value(name) or 0


def compiles() -> int:
    return count("UncachedCompile")


def compile_seconds() -> float:
    return (native()._xla_metric_data("CompileTime") or [0, 0])[1] / 1e9


def graphs() -> int:
    """Return how many graphs have been started."""
    return compiles() + count("CachedCompile")


def unfinished_compiles() -> int:
    """Return the compiles that have begun, less those that have ended.

    Only a rise means anything: under SPMD, each read of a sharded tensor lowers it.
    """
    return compiles() - count("CreateCompileHandles")


def fallbacks() -> dict[str, int]:
    """Return how often each operation has run on the CPU in XLA's place. XLA counts ``item`` too, and we do not."""
    return {name: count(name) for name in native()._get_executed_fallback_ops() if name != ITEM}


def reads() -> int:
    """Return the transfers from the device, less our deferred ones. It may be too low while one of those runs.

    It copies XLA's last thousand samples, which takes about a millisecond.
    """
    return (native()._xla_metric_data("TransferFromDeviceTime") or [0])[0] - api.deferred_reads
