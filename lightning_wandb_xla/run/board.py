"""Small notes that the processes of one job leave for each other on one host.

A note is a JSON file that appears whole or not at all, and outlives a process that is killed. Posting never waits for
a reader. Nothing crosses hosts, and a board that is gone reads as empty.
"""

import contextlib
import json
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any


def process_name(pid: int) -> str:
    """Containers reuse process ids, and a killed job leaves its boards behind, so add the start time where known."""
    try:
        return f"{pid}.{Path(f'/proc/{pid}/stat').read_text().rpartition(')')[2].split()[19]}"
    except OSError:
        return str(pid)


class Board:
    def __init__(self, key: str) -> None:
        self.key = key
        self.lock = threading.RLock()  # for threads of one process that take notes off it
        self._folder = Path(tempfile.gettempdir(), f"lightning-wandb-xla-{os.getuid()}", key)

    def create(self) -> "Board":
        root = self._folder.parent
        root.mkdir(mode=0o700, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise PermissionError(f"{root} belongs to another user. Remove it, or set TMPDIR to a folder of your own.")
        self._folder.mkdir(exist_ok=True)
        return self

    def destroy(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def has(self, name: str = "") -> bool:
        """Whether the note exists; without a name, whether the board does."""
        return (self._folder / name).exists()

    def post(self, name: str, value: Any = True) -> bool:
        draft = self._folder / f".{os.getpid()}.{threading.get_ident()}"
        try:
            draft.write_text(json.dumps(value, default=str))
            draft.replace(self._folder / name)
        except OSError:
            return False
        return True

    def read(self, name: str) -> Any:
        try:
            return json.loads((self._folder / name).read_text())
        except OSError:
            return None

    def read_all(self, prefix: str) -> dict[str, Any]:
        """The notes whose names start with ``prefix``, in the order of their names."""
        try:
            names = sorted(name for name in os.listdir(self._folder) if name.startswith(prefix))
        except OSError:
            return {}
        return {name: value for name in names if (value := self.read(name)) is not None}

    def remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()
