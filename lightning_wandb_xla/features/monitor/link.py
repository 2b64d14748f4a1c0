"""Lets the main run's ``stall_timeout`` and ``health`` cover every host, where the job has a process group.

Guaranteed: a thread does all the talking, on a connection of its own to the group's store, so no step waits for it.
The end of a stage waits for up to ``DEADLINE``. A store that has gone costs one warning.
"""

import threading
import time
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.features.following import CoreFeature
from lightning_wandb_xla.features.monitor import beats, stacks
from lightning_wandb_xla.features.monitor.remote import Bulletin, Inbox, Outbox
from lightning_wandb_xla.job import ledger, notes
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.upstream import places, python, torch

#: The most seconds between two bulletins.
PERIOD = 1.0
DEADLINE = 2.0


class _Link:
    """The thread of the writer, or of a core on another host."""

    def __init__(self, channel: Channel, core: Core) -> None:
        self._folder, self._once, self._ordinal = channel.folder, channel.once, core.ordinal
        self._stage, self._timeout = channel.owner.ledger.stage, channel.owner.plan.options.stall_timeout
        self._period = PERIOD if self._timeout is None else min(PERIOD, self._timeout / 16)
        self._stopped, self._patience = threading.Event(), 0.0
        self._folder.post(notes.LINKED, keep=False)
        self._thread = deadline.start(self._run)

    def stop(self, waits_for_others: bool) -> None:
        """With ``waits_for_others``, the writer gives them a moment, since their last step may have the finding."""
        self._patience = DEADLINE / 2 if waits_for_others else 0
        self._stopped.set()
        deadline.wait(self._thread, DEADLINE)

    def _run(self) -> None:
        with self._once.trying("link this host to the main run"):
            try:
                # The default client serves one call at a time, and a stuck core may be waiting in it.
                if (store := torch.own_store()) is not None:
                    return self._collect(store) if self._ordinal == 0 else self._send(store)
            except RuntimeError as error:
                ledger.warn_of_lost_store(self._once, error)
            self._folder.remove(notes.LINKED, notes.REMOTE_BEATS)

    def _goes_on(self) -> bool:
        return not self._stopped.wait(self._period) and torch.in_process_group()

    def _collect(self, store: Any) -> None:
        inbox = Inbox(store, self._stage, self._folder)
        while self._goes_on():
            inbox.collect()
        if torch.in_process_group():
            deadline.poll(inbox.collect, self._patience)
        self._folder.remove(notes.REMOTE_BEATS)

    def _send(self, store: Any) -> None:
        outbox, evidence = Outbox(store, self._stage), notes.EVIDENCE.of(self._ordinal)
        outbox.send(Bulletin(self._ordinal))
        while self._goes_on():
            if (beat := beats.of_core(self._folder.path, self._ordinal)) is not None:
                now = time.monotonic()
                has_paused = self._timeout is not None and now > beat.moved_at + self._timeout / 2
                stack = places.stack_of(python.frame_of(beat.thread)) if has_paused else ()
                is_compiling = stacks.sighting(beat, (), now).is_compiling
                bulletin = Bulletin(beat.ordinal, beat.step, beat.position, beat.lead_time, is_compiling)
                outbox.send(bulletin, stack, self._folder.read(evidence))
        if torch.in_process_group():
            outbox.send(Bulletin(self._ordinal, has_ended=True), evidence=self._folder.read(evidence))


class LinkHosts(CoreFeature[_Link | None]):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._has_logged = False

    def start(self, core: Core) -> _Link | None:
        is_elsewhere = not self.channel.folder.has(notes.RUN)
        return _Link(self.channel, core) if ledger.has_store(core) and (core.ordinal == 0 or is_elsewhere) else None

    def on_row(self, row: Row, core: Core) -> None:
        self._has_logged = True

    def stop(self, kept: _Link | None, error: BaseException | None) -> None:
        if kept is not None:
            kept.stop(waits_for_others=self._has_logged and error is None)

    def on_disconnecting(self) -> None:
        self.close()
