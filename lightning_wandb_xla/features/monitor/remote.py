"""Carries the beats, stacks and evidence of other hosts' cores to the writer's folder, through a store.

Each such core overwrites a key of its own when it has news, and never reads. So what it sends does not depend on the
number of ranks. The writer reads all those keys in one request.
"""

import json
import time
from typing import Any, NamedTuple

from lightning_wandb_xla.features.monitor.beats import Beat
from lightning_wandb_xla.features.monitor.verdict import Sighting
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.upstream import torch
from lightning_wandb_xla.upstream.places import Frame, Stack

#: What the writer has collected is ignored once it is so many seconds old, as when its process is stuck.
_FRESH = 5.0
#: The large values, which are sent only when they change, and the notes that they become.
_PARCELS = {"stack": notes.REMOTE_STACK, "evidence": notes.EVIDENCE}


class Bulletin(NamedTuple):
    ordinal: int
    step: int = 0
    position: int = 0
    lead_time: float = -1.0
    is_compiling: bool = False
    has_ended: bool = False
    #: For each parcel that the core has, when it sent that.
    parcels: dict[str, float] = {}


class Outbox:
    """One core's end."""

    def __init__(self, store: Any, stage: str) -> None:
        self._store, self._prefix = store, torch.store_key(f"{stage}/beats")
        self._last: Bulletin | None = None
        self._parcels: dict[str, Any] = {}
        self._sent_at: dict[str, float] = {}

    def send(self, bulletin: Bulletin, stack: Stack = (), evidence: Any = None) -> None:
        key = f"{self._prefix}/{bulletin.ordinal}"
        parcels = {name: value for name, value in (("stack", stack), ("evidence", evidence)) if value}
        for name, value in parcels.items():
            if (text := json.dumps(value)) != self._parcels.get(name):
                self._store.set(f"{key}/{name}", text)
                self._parcels[name], self._sent_at[name] = text, time.monotonic()
        bulletin = bulletin._replace(parcels={name: self._sent_at[name] for name in parcels})
        if bulletin != self._last:
            self._store.set(key, json.dumps(bulletin))
            if self._last is None:  # after the key exists, since a read of a missing key would wait for it
                self._store.append(self._prefix, f"{bulletin.ordinal} ")
            self._last = bulletin


class Inbox:
    """The writer's end."""

    def __init__(self, store: Any, stage: str, folder: SharedFolder) -> None:
        self._store, self._prefix, self._folder = store, torch.store_key(f"{stage}/beats"), folder
        self._fetched: dict[tuple[int, str], float] = {}
        store.append(self._prefix, " ")

    def collect(self) -> bool:
        """Put the news into the folder. Return whether every core that was heard has ended."""
        keys = [f"{self._prefix}/{ordinal}" for ordinal in set(self._store.get(self._prefix).decode().split())]
        bulletins = [Bulletin(*one) for one in json.loads(b"[%s]" % b",".join(self._get(keys)))]
        sent = {(one.ordinal, name): at for one in bulletins for name, at in one.parcels.items()}
        new = [parcel for parcel, at in sent.items() if self._fetched.get(parcel) != at]
        values = self._get([f"{self._prefix}/{ordinal}/{name}" for ordinal, name in new])
        for (ordinal, name), value in zip(new, values, strict=True):
            self._folder.post(_PARCELS[name].of(ordinal), json.loads(value), keep=False)
        self._fetched = sent
        running = [one for one in bulletins if not one.has_ended]
        self._folder.post(notes.REMOTE_BEATS, [time.monotonic(), running], keep=False)
        return not running

    def _get(self, keys: list[str]) -> list[bytes]:
        return self._store.multi_get(keys) if keys else []


def _bulletins(folder: SharedFolder) -> list[Bulletin]:
    at, found = folder.read(notes.REMOTE_BEATS) or (0, [])
    return [Bulletin(*one) for one in found] if time.monotonic() < at + _FRESH else []


def beats(folder: SharedFolder) -> list[Beat]:
    """Return the other hosts' beats. Their processes and clocks mean nothing here."""
    return [Beat(one.ordinal, 0, 0, 0, one.step, one.position, 0.0, one.lead_time) for one in _bulletins(folder)]


def sightings(folder: SharedFolder) -> list[Sighting]:
    """Return where the other hosts' cores are. One that has sent no stack is moving, dead, or stuck with the GIL."""

    def stack(one: Bulletin) -> Stack:
        frames = folder.read(notes.REMOTE_STACK.of(one.ordinal)) if "stack" in one.parcels else None
        return tuple(Frame(*frame) for frame in frames or ())

    return [Sighting(one.ordinal, one.step, one.position, stack(one), one.is_compiling) for one in _bulletins(folder)]
