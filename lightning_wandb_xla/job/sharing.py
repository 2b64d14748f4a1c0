"""Tells the other cores which run the writer has opened.

On one host the shared folder carries it. Across hosts it takes the process group's store or, on XLA, one collective as
a stage begins. Nothing here runs inside the training loop.
"""

import itertools
import json
import secrets
import zlib
from typing import Any, NamedTuple

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.upstream import torch, wandb_run, xla

#: Longer than ``wandb.init`` may take.
DEADLINE = 100.0
#: For a core that merely asks for the run's id; the writer may have no logger at all.
ASK_DEADLINE = 20.0

_exchanges = itertools.count()


class Message(NamedTuple):
    """What the writer tells every core as a stage begins. The first two are a ``Handle`` and its ``Details``."""

    handle: Any = None
    details: Any = None
    folder: str = ""
    host: int = 0
    #: A name for the stage, for keys in the process group's store.
    stage: str = ""
    #: Why the writer could not open the run.
    error: str | None = None


def exchange(message: Message, core: Core) -> Message:
    """Return the writer's message on every core. Every core has to call it."""
    data: bytes | None = _encode(message) if core.ordinal == 0 else b""
    if cores.thread_core():
        data = xla.gather(data or b"")[0]  # even with nothing to say: it makes this host's folder ready to read
    elif torch.in_process_group():
        key = torch.store_key(f"stage-{next(_exchanges)}")
        data = _put_in_store(key, data) if data else _take_from_store(key, core)
    return _decode(data)


def _put_in_store(key: str, data: bytes) -> bytes:
    torch.store_set(name := f"{torch.restart_count()}-{secrets.token_hex(4)}", data)
    torch.default_store().set(key, name)
    return data


def _take_from_store(key: str, core: Core) -> bytes | None:
    """Wait for a message that this rank has not had before a restart. Only rank 0's host shares its restart count."""
    store, own_key = torch.default_store(), f"{key}/taken-by-{core.ordinal}"
    beginning = f"{torch.restart_count()}-" if core.host == 0 else ""

    def read(key: str) -> str:
        return store.get(key).decode() if store.check([key]) else ""

    def new_name() -> str:
        name = read(key)
        return name if name != taken and name.startswith(beginning) else ""

    taken = read(own_key)
    if not (name := deadline.poll(new_name, DEADLINE)):
        return None
    store.set(own_key, name)
    return torch.store_get(name)


def _encode(message: Message) -> bytes:
    return zlib.compress(json.dumps(message).encode(), 1)


def _decode(data: bytes | None) -> Message:
    return Message(*json.loads(zlib.decompress(data))) if data else Message()


class Directory:
    """Where one process looks up one run, and enters it for the others."""

    def __init__(self, folder: SharedFolder, run: wandb_run.Run = None) -> None:
        self._folder = folder
        self._number: int | None = None
        self._inherited = run  # a forked child reads the parent's run as it was, and only if it is asked
        self._details: Details | None = None
        self._handle: Handle | None = None
        self._expected: bool | None = None  # another core is creating the run now; False once we have waited

    def set_logger_index(self, number: int) -> None:
        """Set how many loggers this process constructed before. Under torchrun that is all that two ranks share."""
        self._number = number

    @property
    def name_in_store(self) -> str:
        return f"logger-{self._number}-{torch.restart_count()}"

    def publish(self, handle: Handle, details: Details) -> None:
        self.share(details)
        self._folder.post(notes.RUN, handle)
        if self._number is not None and torch.in_process_group():
            torch.store_set(self.name_in_store, _encode(Message(handle, details)))

    def share(self, details: Details) -> bool:
        """Post the details, and return whether the other processes of this host can now read them."""
        if details == self._details and self._folder.is_readable(notes.DETAILS):
            return True
        self._details = details
        return self._folder.post(notes.DETAILS, details)

    def pass_on(self, handle: Handle, details: Details) -> None:
        """Tell the launcher of a host that is not the writer's of the run."""
        self.share(details)
        self._folder.post(notes.REMOTE_RUN, handle)

    def learn(self, details: Details | None) -> None:
        """Remember the run's details. With None, read them from the folder next time."""
        self._details, self._inherited = details, None

    def inherit(self, parents: "Directory") -> None:
        self._details, self._inherited = parents._details, parents._inherited

    def withdraw(self) -> None:
        self._folder.remove(notes.RUN, notes.REMOTE_RUN, notes.DETAILS, notes.FINISHED, notes.SERVICE_DIED)
        self._expected, self._handle = False, None
        self.learn(None)

    def expect(self, core: Core | None) -> None:
        """Have the next look-up wait for the writer, if what that publishes will reach this core."""
        if self._expected is None and core is not None and core.ordinal != 0 and core.world not in (1, None):
            reaches = not core.has_other_hosts if cores.thread_core() else torch.in_process_group()
            self._expected = reaches or None

    def handle(self, wait: bool) -> Handle | None:
        if self._handle is None:
            waits = wait and bool(self._expected)
            found = deadline.poll(self._look, ASK_DEADLINE if waits else 0)
            self._handle = found and Handle(*found)
            if waits:
                self._expected = False
        return self._handle

    def _look(self) -> Any:
        found = self._folder.read(notes.RUN) or self._folder.read(notes.REMOTE_RUN)
        if found is None and self._expected and self._number is not None and torch.in_process_group():
            found, details, *_ = _decode(torch.store_get(self.name_in_store))
            self.learn(details and Details(*details))
        return found

    def details(self) -> Details | None:
        if self._details is None and self._inherited is not None:
            self._details = Details.of(self._inherited)
        elif self._details is None and (found := self._folder.read(notes.DETAILS)):
            self._details = Details(*found)
        return self._details
