"""Small notes that the processes of one job leave for each other on one host. ``notes`` lists their kinds.

Guaranteed: a note is a JSON file that appears whole or not at all, and outlives a process that is killed; nothing here
waits for a reader, or raises; a process can read its own notes even if the disk is full, and puts them back if the
folder is emptied. Not guaranteed: that others see a note. Nothing crosses hosts.
"""

import contextlib
import json
import os
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from lightning_wandb_xla.job import notes
from lightning_wandb_xla.notices import Once

_ROOT = "lightning-wandb-xla-"
_once = Once()
#: The folders that this process removes as it exits. A rank that runs the script again may look for one long after its
#: run has ended.
_to_remove: set[str] = set()
os.register_at_fork(after_in_child=_to_remove.clear)


def _status(pid: int) -> list[str]:
    """The fields of Linux's ``stat`` file, from the state on. Empty elsewhere."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def process_name(pid: int) -> str:
    """Return a process's id with its start time, since containers reuse ids and a killed job leaves its folders."""
    return ".".join([str(pid), *_status(pid)[19:20]])


def is_alive(pid: int) -> bool:
    """Whether the process runs. One that has died does not, even if its parent has yet to notice."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return _status(pid)[:1] != ["Z"]


def is_suspended(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    return _status(pid)[:1] in (["T"], ["t"])


def launcher_is_alive(key: str) -> bool:
    """Whether the process that started the job runs. A key begins with its name."""
    name = key.partition("-")[0]
    pid = int(name.partition(".")[0])
    return is_alive(pid) and process_name(pid) in (name, str(pid))


def path_for(key: str) -> str:
    try:
        temporary = tempfile.gettempdir()
    except OSError:  # Python could write to none, so our first note will say what is wrong
        temporary = "/tmp"
    return os.path.join(temporary, f"{_ROOT}{os.getuid()}", key)


def _is_anothers(folder: Path) -> bool:
    """Whether another user owns our top folder. Its name can be guessed, and we would believe their notes."""
    return os.path.lexists(folder) and folder.name.startswith(_ROOT) and folder.lstat().st_uid != os.getuid()


def remove_all() -> None:
    while _to_remove:
        shutil.rmtree(_to_remove.pop(), ignore_errors=True)


class SharedFolder:
    def __init__(self, path: str) -> None:
        self.lock = threading.RLock()  # also for threads of one process that read a note and then change it
        self.move(path)

    def move(self, path: str) -> None:
        self.path = self._wanted = Path(path)
        if _is_anothers(self.path.parent):
            self._fail(PermissionError("it belongs to another user"))
            self.path = Path(os.devnull, self.path.name)  # where nothing can be read or written
        self._mine: dict[str, Any] = {}
        self._may_create = False
        self._is_written = True  # whether the folder has all of `_mine`, unless it was emptied

    def create(self, remove_at_exit: bool = False) -> None:
        self._may_create = True
        if remove_at_exit:
            _to_remove.add(str(self.path))
        self.post(self._marker)

    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def has(self, name: str) -> bool:
        return self.is_readable(name) or (not self._is_written and name in self._mine)

    def is_readable(self, name: str) -> bool:
        """Whether other processes can read the note too."""
        self._mend()
        return os.path.exists(self.path / name)

    def post(self, name: str, value: Any = True, keep: bool = True) -> bool:
        """Write a note, and return whether others can now read it. With ``keep``, this process remembers it too."""
        with self.lock:
            first = not self._mine
            self._mine[self._marker] = True
            self._is_written &= not first
            written = self._mend() and self._write(name, value)
            if keep:
                self._mine[name] = value
                self._is_written &= written
            return written

    def claim(self, name: str) -> bool:
        """Return True to the first process of the host that asks, and to each if the folder cannot be written to."""
        try:
            (self.path / name).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def read(self, name: str) -> Any:
        if not self._mend() and name in self._mine:
            return self._mine[name]
        try:
            return json.loads((self.path / name).read_text())
        except FileNotFoundError:
            return None
        except (OSError, ValueError):
            return self._mine.get(name)

    def read_all(self, prefix: str) -> dict[str, Any]:
        """The notes whose names start with ``prefix``, in the order of their names."""
        names = set() if self._mend() else set(self._mine)
        try:
            names.update(os.listdir(self.path))
        except OSError:
            names.update(self._mine)
        wanted = sorted(name for name in names if name.startswith(prefix))
        return {name: value for name in wanted if (value := self.read(name)) is not None}

    def stamp(self, prefix: str) -> object:
        """Return a value that changes when a note with this prefix does. It reads none of them."""
        try:
            with os.scandir(self.path) as entries:
                found = [(one.name, one.stat()) for one in entries if one.name.startswith(prefix)]
        except OSError:
            return object()
        return sorted((name, status.st_mtime_ns, status.st_size, status.st_ino) for name, status in found)

    def take_all(self, prefix: str) -> dict[str, Any]:
        """Read and remove the notes with this prefix. Of several processes that try at once, one gets each note."""
        taken = {}
        for name, value in self.read_all(prefix).items():
            with contextlib.suppress(OSError):
                (self.path / name).unlink()
                taken[name] = value
        return taken

    def remove(self, *names: str) -> None:
        with self.lock:
            for name in names:
                self._mine.pop(name, None)
                with contextlib.suppress(OSError):
                    (self.path / name).unlink()

    @property
    def _marker(self) -> str:
        """A note whose absence tells this process that its others are gone too."""
        return notes.HERE.of(os.getpid())

    def _mend(self) -> bool:
        """Write again what has been lost. Returns whether the folder holds all of this process's notes."""
        if not self._mine or (self._is_written and os.path.exists(self.path / self._marker)):
            return True
        with self.lock:
            self._is_written = self._make() and all(self._write(*note) for note in self._mine.items())
            return self._is_written

    def _make(self) -> bool:
        if self.exists() and not _is_anothers(self.path.parent):
            self._may_create = True
            return True
        # Once the launcher has gone, no one would remove it again.
        if not self._may_create or not (str(self.path) in _to_remove or launcher_is_alive(self.path.name)):
            return False
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if _is_anothers(self.path.parent):
                raise PermissionError("it belongs to another user")
            self.path.mkdir(exist_ok=True)
        except OSError as error:
            return self._fail(error)
        return True

    def _write(self, name: str, value: Any) -> bool:
        draft = self.path / f".{os.getpid()}.{threading.get_ident()}"
        try:
            draft.write_text(json.dumps(value, default=str))
            draft.replace(self.path / name)
        except OSError as error:
            return self._fail(error)
        return True

    def _fail(self, error: OSError) -> bool:
        _once(
            self._wanted,
            f"Cannot write to {self.path.parent} ({error}), so the run may miss other processes' failures and per_core"
            " values. Free some space there, or set TMPDIR to another folder.",
        )
        return False
