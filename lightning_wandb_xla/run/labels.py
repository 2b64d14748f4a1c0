"""Keeps a run's name, tags and notes alike in the processes that have it open.

wandb sends all three whenever one changes, so a process with old ones would undo what another has set. Each process
therefore leaves a note of what has changed, and when. For the name, the notes, each tag and the tags' order, the change
that was noticed last wins.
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
        self._changes: dict[str, tuple[float, Any]] = {}  # others' too, since the folder may be emptied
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
            notes = [self._changes, *self._folder.read_all(_NOTES).values()]
            self._changes = dict(sorted((item for note in notes for item in note.items()), key=lambda item: item[1][0]))
            if self._read() != own:  # the script has just changed one, which the next exchange will take in
                return False
            latest = own | {key: value for key, (_, value) in self._changes.items()}
            found = [key.removeprefix(_TAG) for key in latest if key.startswith(_TAG)]
            tags = [tag for tag in dict.fromkeys([*latest["order"], *found]) if latest.get(_TAG + tag)]
            self._known = _one_by_one(latest["name"], tags, latest["notes"])
            if self._known == own:
                return False
            wandb_run.know_labels(self._run, latest["name"], tags, latest["notes"])
            return bool(changed)

    def _read(self) -> dict[str, Any]:
        return _one_by_one(*credentials.hide_in(wandb_run.labels(self._run)))


def forget(folder: SharedFolder) -> None:
    """For a run that is created again, which takes its labels from ``wandb.init``."""
    folder.remove(*folder.read_all(_NOTES))


def _one_by_one(name: str | None, tags: list[str], notes: str | None) -> dict[str, Any]:
    return {"name": name, "notes": notes, "order": tags, **{_TAG + tag: True for tag in tags}}
