"""Our patch to Accelerate's use of the environment."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from lightning_wandb_xla.upstream import patches

_lock = threading.RLock()


def keep_the_environment() -> None:
    """Keep Accelerate from emptying the environment.

    ``Accelerator()`` empties ``os.environ`` for a moment, to find the defaults of its own settings. A sibling PJRT
    thread then misses torch-xla's variables and ``WANDB_MODE``, and if both threads do it they are lost for good. So
    hide only Accelerate's own, one thread at a time.
    """
    if "torch_xla" in sys.modules:
        patches.ENVIRONMENT.wrap(_hide)


@contextlib.contextmanager
def _hide(original: Any) -> Iterator[None]:
    with _lock:
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("ACCELERATE_")}
        try:
            yield
        finally:
            os.environ.update(hidden)
