"""Finds a pending tensor that one core logs and the others do not. That core then runs a graph of its own.

A collective could tell, but would itself hang. So each core notes the keys in the shared folder, and the writer
compares.
"""

import time
from collections.abc import Iterable

from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import xla

#: How far one core may be ahead of the others, in seconds.
LEAD = 30.0
_MOST_KEYS = 200


class PendingKeys:
    def __init__(self, folder: SharedFolder, once: Once) -> None:
        self._folder, self._once = folder, once
        self._since: dict[int, dict[str, float]] = {}

    def note(self, ordinal: int, keys: Iterable[str]) -> None:
        since = self._since.setdefault(ordinal, {})
        new = {str(key) for key in keys} - since.keys()
        if new and len(since) < _MOST_KEYS:
            since.update(dict.fromkeys(new, time.time()))
            if cores.thread_core() and xla.runtime().local_device_count() > 1:  # else no other core shares the folder
                self._folder.post(f"pending-{ordinal}", dict(since))

    def check(self, all_have_left: bool) -> None:
        notes = self._folder.read_all("pending-")
        for name, since in notes.items():
            if len(since) >= _MOST_KEYS:
                continue
            for key, first in since.items():
                # Cores that each log a key of their own, such as "loss/3", hold the same tensors all the same.
                is_alone = len(since) > max((len(other) for other in notes.values() if other is not since), default=0)
                is_alone &= all(key not in other for other in notes.values() if other is not since)
                if is_alone and (all_have_left or time.time() > first + LEAD) and not self._folder.has("warned-alone"):
                    self._folder.post("warned-alone")
                    self._once(
                        "alone",
                        f"Only core {name.removeprefix('pending-')} logged {key!r}, a tensor that had not been computed"
                        " yet. So it runs a graph that the other cores do not, which can hang a TPU. Make the call on"
                        " every core, with no rank check around it: the logger picks the core that writes.",
                    )
