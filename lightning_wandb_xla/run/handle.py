"""Only for the pickles of format 1, which name this module. Nothing in the package imports it."""

from lightning_wandb_xla.compat.format1 import Handle

__all__ = ["Handle"]
