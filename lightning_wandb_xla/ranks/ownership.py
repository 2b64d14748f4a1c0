"""Catches one model object that two PJRT threads share. XLA fails on that at random, and never says why."""

import threading
import weakref

from torch import nn

from lightning_wandb_xla.ranks import cores

_owners: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def claim(model: nn.Module) -> None:
    core = cores.thread_core()
    if core is None:
        return
    with _lock:
        for module in model.modules():
            holds_weights = next(module.parameters(recurse=False), None) is not None
            if holds_weights and (owner := _owners.setdefault(module, core.ordinal)) != core.ordinal:
                raise RuntimeError(
                    f"Cores {owner} and {core.ordinal} are threads of one process, and share one"
                    f" {type(module).__name__} object: it is a global, a closure or a launcher argument. Each core"
                    " moves it to its own device. Build the model inside the function that each core runs, or start"
                    " that function with `model = copy.deepcopy(model)`."
                )
