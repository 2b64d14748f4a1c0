"""Keeps a run's name, tags and notes alike in the processes that have it open.

wandb sends all three whenever one changes, so a process with old ones would undo what another has set.
"""

from typing import Any

from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.upstream import wandb_run

_NOTE = "labels"


class Labels:
    def __init__(self, folder: SharedFolder, run: wandb_run.Run) -> None:
        self._folder, self._run = folder, run
        self._own = wandb_run.labels(run)
        self._note: list[Any] | None = None
        self.exchange()  # wandb 0.28 gives a process that attaches the labels that the run began with

    def exchange(self) -> None:
        with self._folder.lock:
            if (own := wandb_run.labels(self._run)) != self._own:
                self._own, self._note = own, list(credentials.hide_in(own))
                self._folder.post(_NOTE, self._note, keep=False)
            elif (note := self._folder.read(_NOTE)) and note != self._note:
                wandb_run.know_labels(self._run, *note)
                self._own, self._note = wandb_run.labels(self._run), note
