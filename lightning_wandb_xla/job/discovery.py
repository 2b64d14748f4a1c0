"""How a process finds the run that another one has opened.

On one host the shared folder carries it. Across hosts it takes the process group's store or, on XLA, one collective as
a stage begins. Nothing here runs inside the training loop.
"""

import itertools
import json
import os
import secrets
import sys
import threading
import zlib
from typing import Any, NamedTuple

from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.run_info import RunInfo, RunMetadata
from lightning_wandb_xla.job.store import default_store, restart_count, store_key
from lightning_wandb_xla.rank import Rank, current_rank, in_process_group, thread_rank
from lightning_wandb_xla.util import process, threads
from lightning_wandb_xla.util.timeouts import timeouts

#: The store refuses to be sent 8 MiB at once.
_PIECE = 4 << 20
_loggers_of_process = itertools.count()
_stages = itertools.count()


class _InRank(threading.local):
    def __init__(self) -> None:
        self.loggers = itertools.count()


_in_rank = _InRank()


class LoggerId(NamedTuple):
    """Matches the loggers that several processes construct, by the order in which they do."""

    #: Loggers with the same key share a folder.
    key: str
    number: int
    #: Whether this is the one whose process ends the run, and not a repeat of it on another rank.
    is_first: bool

    @classmethod
    def of_own_job(cls, number: int) -> "LoggerId":
        return cls(f"{process.unique_name(os.getpid())}-{number}", number, True)

    @classmethod
    def next(cls) -> "LoggerId":
        """Return the id of a logger that the caller is constructing."""
        parent, rank = process.unique_name(os.getppid()), current_rank()
        if rank and rank.world_size != 1 and process.is_child():  # inside the function that each rank runs
            number = next(_in_rank.loggers)
            key = f"{parent}-launch{process.launch_number(rank.local_rank)}-{number}"
            return cls(key, number, rank.is_global_zero)
        number = next(_loggers_of_process)
        if process.is_importing_main() or os.environ.get("LOCAL_RANK", "").lstrip("0"):  # the script is run again
            return cls(f"{parent}-{number}", number, False)
        return cls.of_own_job(number)


class RunDiscovery:
    """The files by which the processes of one host find one run. ``name`` begins each file's name."""

    def __init__(self, folder: SharedFolder, name: str) -> None:
        self._folder, self._name = folder, name

    def read(self, what: str) -> Any:
        return self._folder.read(f"{self._name}-{what}")

    def write(self, what: str, value: object = True) -> bool:
        """Tell the host's processes something of the run, and return whether they can now read it."""
        return self._folder.write(f"{self._name}-{what}", value)

    def publish(self, info: RunInfo, metadata: RunMetadata | None, is_on_this_host: bool = True) -> None:
        self.write("metadata", metadata)
        self.write("info" if is_on_this_host else "remote-info", info)

    def is_on_this_host(self) -> bool:
        """Whether the run exists, and a process of this host can attach to it."""
        return self.read("info") is not None

    def info(self) -> RunInfo | None:
        found = self.read("info") or self.read("remote-info")
        return found and RunInfo(*found)

    def metadata(self) -> RunMetadata | None:
        found = self.read("metadata")
        return found and RunMetadata(*found)


# Between ranks that may share no folder


def broadcast(value: object, rank: Rank) -> Any:
    """Return rank 0's value on every rank, or None if it does not come. Every rank calls it as a stage begins."""
    if thread_rank():
        # Unlike Lightning's broadcast, this pads data of unequal length. After it, this host's folder is ready too.
        data = _serialize(value) if rank.is_global_zero else b""
        return _deserialize(sys.modules["torch_xla.core.xla_model"].rendezvous("lightning_wandb_xla", data)[0])
    if not in_process_group():
        return None
    name = f"stage-{next(_stages)}"
    if rank.is_global_zero:
        put_in_store(name, value)
        return value
    return take_from_store(name, rank, timeouts.join)


def put_in_store(name: str, value: object) -> None:
    """Leave a value for ``take_from_store``."""
    store, data = default_store(), _serialize(value)
    token = f"{restart_count()}-{secrets.token_hex(4)}"
    for start in range(0, len(data), _PIECE):
        store.append(store_key(token), data[start : start + _PIECE])
    store.set(_key_for_this_world(name), token)


def take_from_store(name: str, rank: Rank, seconds: float) -> Any:
    """Wait for a value that rank 0 has left in this round of torchrun. Return None if none comes.

    The store outlives a round. So a value counts only if it is for a job of this size and no earlier process of this
    rank has taken it. On rank 0's host it must also be from this restart: other nodes may count differently.
    """
    store, key = default_store(), _key_for_this_world(name)
    own_key = f"{key}/taken-by-{rank.global_rank}"
    beginning = f"{restart_count()}-" if rank.node_rank == 0 else ""

    def read(key: str) -> str:
        return store.get(key).decode() if store.check([key]) else ""

    def find_new() -> str | None:
        entry = read(key)
        return entry if entry != taken and entry.startswith(beginning) else None

    taken = read(own_key)
    entry = threads.poll(find_new, seconds)
    if not entry:
        return None
    store.set(own_key, entry)
    return _deserialize(store.get(store_key(entry)))


def _key_for_this_world(name: str) -> str:
    return store_key(f"{name}/of-{sys.modules['torch.distributed'].get_world_size()}")


def _serialize(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def _deserialize(data: bytes) -> object:
    return json.loads(zlib.decompress(data)) if data else None
