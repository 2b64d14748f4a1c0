"""What one core has seen, as one note in the shared folder. Whoever has all the notes draws the conclusions."""

from typing import Any

from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder


class Evidence:
    """Plain values by kind and name. The kinds are ``findings``, ``nonfinite``, ``weights`` and ``steps``."""

    def __init__(self, folder: SharedFolder, ordinal: int) -> None:
        self._folder, self._note = folder, notes.EVIDENCE.of(ordinal)
        self._found: dict[str, dict[str, Any]] = folder.read(self._note) or {}  # from this process's earlier stages

    def get(self, kind: str) -> dict[str, Any]:
        return self._found.get(kind, {})

    def put(self, kind: str, name: str, value: Any) -> None:
        """Any of the core's threads may call it."""
        with self._folder.lock:
            self._found = {**self._found, kind: {**self.get(kind), name: value}}
            self._folder.post(self._note, self._found)


def of_all_cores(folder: SharedFolder) -> dict[int, dict[str, dict[str, Any]]]:
    return {
        int(name.removeprefix(notes.EVIDENCE.each)): one for name, one in folder.read_all(notes.EVIDENCE.each).items()
    }
