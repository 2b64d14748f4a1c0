"""Keeps a run's name, tags and notes alike in the processes that have it open.

wandb sends all three whenever one changes, so a process with old ones would undo what another has set. Each process
therefore leaves a note of what it changed, and when. For the name, the notes and each tag, the latest change wins.
"""

import time
import uuid
from typing import Any

from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.upstream import wandb_run

_NOTES, _TAG = "labels-", "tag "


class Labels:
    def __init__(self, folder: SharedFolder, run: wandb_run.Run) -> None:
        self._folder, self._run = folder, run
        self._note = _NOTES + uuid.uuid4().hex
        self._changes: dict[str, tuple[float, Any]] = {}
        self._known = self._read()
        self.exchange()  # wandb 0.28 gives a process that attaches the labels that the run began with

    def exchange(self) -> bool:
        """Whether our change has crossed with another's. wandb then lacks one, so the labels must be sent again."""
        with self._folder.lock:
            own = self._read()
            changed = [key for key in self._known | own if own.get(key) != self._known.get(key)]
            if changed:
                self._changes |= {key: (time.monotonic(), own.get(key)) for key in changed}
                self._folder.post(self._note, self._changes)
            changes = [change for note in self._folder.read_all(_NOTES).values() for change in note.items()]
            latest = {key: value for key, (_, value) in sorted(changes, key=lambda change: change[1][0])}
            self._known = {key: value for key, value in (own | latest).items() if value is not None}
            if self._known == own:
                return False
            tags = [key.removeprefix(_TAG) for key in self._known if key.startswith(_TAG)]
            wandb_run.know_labels(self._run, self._known.get("name"), tags, self._known.get("notes"))
            return bool(changed)

    def _read(self) -> dict[str, Any]:
        name, tags, notes = credentials.hide_in(wandb_run.labels(self._run))
        labels = {"name": name, "notes": notes, **{_TAG + tag: True for tag in tags}}
        return {key: value for key, value in labels.items() if value is not None}
