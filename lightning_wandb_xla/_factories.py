"""Lightning's ``callbacks_factory`` entry points. Every Trainer and Fabric calls them, so they import nothing early."""

from importlib import import_module

_wanted = False
#: What ``install`` has been given, for each logger's constructor.
default_arguments: dict[str, object] = {}


def turn_on() -> None:
    """Have each later Trainer and Fabric get our callback, now that a logger exists."""
    global _wanted
    _wanted = True


def _callbacks(module: str) -> list[object]:
    if not _wanted:
        return []
    return [import_module(module, __package__).XlaRankCallback._automatic()]


def for_lightning() -> list[object]:
    return _callbacks(".callback")


def for_pytorch_lightning() -> list[object]:
    return _callbacks(".pytorch_lightning")
