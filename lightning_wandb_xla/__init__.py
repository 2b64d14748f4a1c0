"""Exact, nearly free Weights & Biases logging for Lightning on TPUs and other multi-process set-ups."""

# Every Trainer in the environment imports this package through its entry points, so names load on first use.
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from lightning_wandb_xla.callback import WandbSaveConfigCallback, XlaRankCallback
    from lightning_wandb_xla.logger import XlaSafeWandbLogger

__version__ = "0.3.0"
__all__ = ["WandbSaveConfigCallback", "XlaRankCallback", "XlaSafeWandbLogger"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".logger" if name.endswith("Logger") else ".callback", __name__), name)
