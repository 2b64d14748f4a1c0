"""Private names of torch-xla's counters. They are the process's, and 0 where XLA has not started."""

from lightning_wandb_xla.upstream import xla, xla_tensors
from lightning_wandb_xla.upstream.xla import native

_ITEM = "aten::_local_scalar_dense"


def _count(name: str) -> int:
    return (native()._xla_counter_value(name) or 0) if xla.runtime() else 0


def unfinished_compiles() -> int:
    """Return how many compiles have begun and not ended."""
    return _count("UncachedCompile") - _count("CreateCompileHandles")


def fallbacks() -> dict[str, int]:
    """How often each operation has run on the CPU in XLA's place. ``item`` is one to XLA, and a read to us."""
    names = native()._get_executed_fallback_ops() if xla.runtime() else ()
    return {name: _count(name) for name in names if name != _ITEM}


def reads() -> int:
    """The transfers from the device, less our deferred ones. It may be too low while one of those runs.

    It copies XLA's last thousand samples, which takes about a millisecond.
    """
    found = native()._xla_metric_data("TransferFromDeviceTime") if xla.runtime() else None
    return (found[0] if found else 0) - xla_tensors.deferred_reads()
