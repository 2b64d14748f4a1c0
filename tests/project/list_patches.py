"""Prints each patch that the package declares, with its reason and its module."""

import importlib
import pkgutil
import sys

import lightning_wandb_xla
from lightning_wandb_xla.util.patch import Patches


def declared():
    """Each patch, with the module that declares it. The emulator's are left out."""
    for found in pkgutil.walk_packages(lightning_wandb_xla.__path__, "lightning_wandb_xla."):
        name = found.name.removeprefix("lightning_wandb_xla.")
        if not name.startswith(("testing", "__main__")) and not name.endswith(("_xla", "_loops")):
            sets = [one for one in vars(importlib.import_module(found.name)).values() if isinstance(one, Patches)]
            own = [patch for one in sets for patch in one.declared if patch.replacement.__module__ == found.name]
            yield from ((name, patch) for patch in own)


def table():
    rows = (
        f"{patch.path} of {patch.modules[0].partition('.')[0]} ({module})\n    {patch.why}\n"
        for module, patch in declared()
    )
    return "".join(dict.fromkeys(rows))


if __name__ == "__main__":
    sys.stdout.write(table())
