"""Exact, nearly free Weights & Biases logging for Lightning on TPUs and other multi-process set-ups."""

# Every Trainer in the environment imports this package through its entry points, so names load on first use.
import sys
from importlib import import_module
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from lightning_wandb_xla.callback import WandbSaveConfigCallback, XlaRankCallback
    from lightning_wandb_xla.drop_in import install
    from lightning_wandb_xla.logger import XlaSafeWandbLogger

__version__ = "0.4.0"
__all__ = ["WandbSaveConfigCallback", "XlaRankCallback", "XlaSafeWandbLogger", "install"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"XlaSafeWandbLogger": ".logger", "install": ".drop_in"}.get(name, ".callback")
    return getattr(import_module(module, __name__), name)


def _keep_importable(old_name: str, new_name: str) -> None:
    """Let pickle find a module under a name that it had in an earlier release. That needs no file."""

    def look_up(name: str) -> object:
        if name not in _STORED_OBJECTS:
            raise AttributeError(name)
        return getattr(import_module(f"{__name__}.{new_name}"), name)

    module = sys.modules[f"{__name__}.{old_name}"] = ModuleType(f"{__name__}.{old_name}")
    vars(module).update(__getattr__=look_up, __path__=[])


#: The modules that users' pickles and checkpoints name, each after its package, and where their contents are now.
_STORED_NAMES = {
    **dict.fromkeys(("upstream", "upstream.wandb_config"), "client.config"),
    **dict.fromkeys(("run", "run.birth", "run.handle", "run.standin"), "session.format1"),
    **dict.fromkeys(("metrics", "metrics.watch", "metrics.recorder"), "session.format1"),
}
#: Tools that search every loaded module for a name must not make us import anything.
_STORED_OBJECTS = ("copy_of", "arrive", "Handle", "Journal", "StandIn", "Watch", "Recorder")
for _names in _STORED_NAMES.items():
    _keep_importable(*_names)
