"""The folder in which the processes of one job leave small files for each other, on one host.

Guaranteed: a file holds JSON and no credential, appears whole or not at all, and outlives a process that is killed;
nothing here waits for a reader, or raises; a process can read what it has written even if the disk is full or the
folder has been emptied. Not guaranteed: that the others can.
"""

import contextlib
import json
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from lightning_wandb_xla.util import process, redact
from lightning_wandb_xla.util.log import process_warnings
from lightning_wandb_xla.util.threads import in_forked_child

_ROOT = "lightning-wandb-xla-"
#: The folders that this process removes as it exits. A rank that runs the script again may look for one long after its
#: run has ended.
_to_remove: set[Path] = set()
in_forked_child(_to_remove.clear)


def path_for(key: str) -> str:
    """Return the folder of the logger with this key."""
    try:
        temporary = tempfile.gettempdir()
    except OSError:  # Python could write to none, so our first file will say what is wrong
        temporary = "/tmp"
    return os.path.join(temporary, f"{_ROOT}{os.getuid()}", key)


def main_process_is_alive(key: str) -> bool:
    """Whether the process that started the job runs. A logger's key begins with its name."""
    name = key.partition("-")[0]
    pid = int(name.partition(".")[0])
    return process.is_alive(pid) and process.unique_name(pid) == name


def remove_own_folders() -> None:
    while _to_remove:
        shutil.rmtree(_to_remove.pop(), ignore_errors=True)


class SharedFolder:
    def __init__(self, path: str) -> None:
        self.move(path)

    def move(self, path: str) -> None:
        """Use another folder from now on."""
        self.path = self._wanted = Path(path)
        self._written: dict[str, str] = {}
        self._may_create = False
        self._refuse_anothers()

    def create(self, remove_at_exit: bool = False) -> None:
        self._may_create = True
        if remove_at_exit:
            _to_remove.add(self.path)
        with contextlib.suppress(OSError):  # the first write will say why
            self._make(is_new=True)

    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def write(self, name: str, value: object = True, remember: bool = True) -> bool:
        """Write a file, and return whether others can now read it. With ``remember``, this process always can."""
        text = redact.hide(json.dumps(value, default=str))
        if remember:
            self._written[name] = text
        try:
            if not self._make():
                return False
            draft = self.path / f".{os.getpid()}.{threading.get_ident()}"
            draft.write_text(text)
            draft.replace(self.path / name)
        except OSError as error:
            self._warn(error)
            self._unlink(name)  # or we would read an older value
            return False
        return True

    def read(self, name: str) -> Any:
        """Return a file's value, or None if there is no such file."""
        try:
            return json.loads((self.path / name).read_text())
        except (OSError, ValueError):
            return json.loads(self._written.get(name, "null"))

    def read_all(self, prefix: str) -> dict[str, Any]:
        """Return the values of the files whose names begin with ``prefix``, in the order of their names."""
        names = set(self._written)
        with contextlib.suppress(OSError):
            names.update(os.listdir(self.path))
        found = {name: self.read(name) for name in sorted(names) if name.startswith(prefix)}
        return {name: value for name, value in found.items() if value is not None}

    def claim(self, name: str) -> bool:
        """Return True to the first process of the host that asks, and to each if the folder cannot be written to."""
        try:
            (self.path / name).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def remove(self, name: str) -> None:
        self._written.pop(name, None)
        self._unlink(name)

    def _unlink(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).unlink()

    def _make(self, is_new: bool = False) -> bool:
        """Create the folder if it is missing. Once the main process has gone, no one would remove it again."""
        self._may_create |= self.exists()
        if self._may_create and not self.exists():
            if not is_new and self.path not in _to_remove and not main_process_is_alive(self.path.name):
                return False
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._refuse_anothers()
            self.path.mkdir(exist_ok=True)
        return self._may_create

    def _refuse_anothers(self) -> None:
        """Stay out of a top folder that another user owns. Its name can be guessed, and we would trust their files."""
        top = self.path.parent
        if top.name.startswith(_ROOT) and os.path.lexists(top) and top.lstat().st_uid != os.getuid():
            self._warn(PermissionError("it belongs to another user"))
            self.path = Path(os.devnull, self.path.name)  # where nothing can be read or written

    def _warn(self, error: OSError) -> None:
        process_warnings.warn_once(
            self._wanted,
            f"Cannot write to {self._wanted.parent} ({error}), so the run may miss other processes' failures and"
            " per_core values. Free some space there, or set TMPDIR to another folder.",
        )
