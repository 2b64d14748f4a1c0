"""Hooks around each call of torch-xla that may reuse a buffer, and around its reads."""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_wandb_xla.upstream import patches

#: Gets the tensors that are about to be computed, or None for all that are alive.
Hook = Callable[[Sequence[Tensor] | None], AbstractContextManager[None]]


def around_sync(hook: Hook, before_other_graph: Callable[[], None]) -> None:
    """Enter ``hook`` around each call that may reuse a buffer."""

    def whole(original: Any, *args: Any, **kwargs: Any) -> Any:
        with hook(None):
            return original(*args, **kwargs)

    def partial(original: Any, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("sync_xla_data", True):  # it reuses no buffer, and our own graphs come this way
            before_other_graph()
            return original(tensors, *args, **kwargs)
        with hook(tensors):
            return original(tensors, *args, **kwargs)

    def compiled(original: Any, *args: Any, **kwargs: Any) -> Any:
        with hook(()):
            return original(*args, **kwargs)

    patches.SYNC.wrap(whole)
    patches.PARTIAL_SYNC.wrap(partial)
    patches.COMPILED_STEP.wrap(compiled)
    patches.CLEAR_PENDING.wrap(compiled)


@functools.cache
def before_read(hook: Callable[[], None]) -> torch.library.Library:
    """Call ``hook`` before each transfer from XLA, for good: a kernel cannot be removed while a thread may be in it."""

    def kernel(original: Any, *args: Any, **kwargs: Any) -> Any:
        hook()
        return original.call_boxed(*args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is overridden
        for name in ("_to_copy", "_to_cpu", "_copy_from"):
            original = torch.library.get_kernel(f"aten::{name}", "XLA")
            library.impl(name, functools.partial(kernel, original), "XLA", with_keyset=True)
    return library
