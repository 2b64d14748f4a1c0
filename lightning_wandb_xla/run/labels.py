"""Keeps a run's name, tags and notes alike in the processes that have it open.

wandb sends all three whenever one changes, so a process with old ones would undo what another has set. Each process
therefore leaves a note of what has changed, and when. For the name, the notes, each tag and the tags' order, the change
that was noticed last wins.
"""

import time
import uuid
from typing import Any

from lightning_wandb_xla.job import credentials, notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.upstream import wandb_page, wandb_run

_TAG = "tag "
#: The seconds after which we take the server to have a change of ours.
_SETTLED = 20.0


class Labels:
    def __init__(self, folder: SharedFolder, run: wandb_run.Run) -> None:
        self._folder, self._run = folder, run
        self._note = notes.LABELS.of(uuid.uuid4().hex)
        self._changes: dict[str, tuple[float, Any]] = {}  # others' too, since the folder may be emptied
        self._known = self._read()
        self.exchange()  # wandb 0.28 gives a process that attaches the labels that the run began with

    def exchange(self) -> bool:
        """Merge the processes' labels. Return True if ours crossed with another's, and so must be sent again."""
        with self._folder.lock:
            own = self._read()
            changed = [key for key in self._known | own if own.get(key) != self._known.get(key)]
            if changed:
                self._changes |= {key: (time.monotonic(), own.get(key)) for key in changed}
                self._folder.post(self._note, self._changes)
            known = [self._changes, *self._folder.read_all(notes.LABELS.each).values()]
            self._changes = dict(sorted((item for note in known for item in note.items()), key=lambda item: item[1][0]))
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

    def take_page_edits(self) -> None:
        """Learn what was edited on the run's page, which sending a tag would undo. Our own recent changes stand."""
        if (page := wandb_page.labels(self._run)) is None:
            return
        with self._folder.lock:
            self.exchange()
            own, theirs = self._read(), _one_by_one(page.name, page.tags, page.notes)
            recent = {key for key, (at, _) in self._changes.items() if at > time.monotonic() - _SETTLED}
            merged: dict[str, Any] = {key: (own if key in recent else theirs).get(key) for key in own | theirs}
            tags = [tag for tag in dict.fromkeys([*merged["order"], *own["order"], *page.tags]) if merged[_TAG + tag]]
            wandb_run.know_labels(self._run, merged["name"], tags, merged["notes"])
            if page.group:
                wandb_run.use_settings(self._run, {"run_group": page.group})

    def _read(self) -> dict[str, Any]:
        return _one_by_one(*credentials.hide_in(wandb_run.labels(self._run)))


def forget(folder: SharedFolder) -> None:
    """Drop the shared labels of a run that is created again, which takes its own from ``wandb.init``."""
    folder.remove(*folder.read_all(notes.LABELS.each))


def _one_by_one(name: str | None, tags: list[str], text: str | None) -> dict[str, Any]:
    return {"name": name, "notes": text, "order": tags, **{_TAG + tag: True for tag in tags}}
