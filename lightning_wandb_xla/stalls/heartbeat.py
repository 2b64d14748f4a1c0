"""Each core's progress, in a small file that other processes can read while that core holds the GIL."""

import contextlib
import os
import struct
from pathlib import Path
from typing import NamedTuple

from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import is_alive

_LAYOUT = struct.Struct("qqQqqqddd")
#: The ordinal of a main process that waits for its cores to begin.
STARTING = -1


class Beat(NamedTuple):
    """One core's progress. Times are ``time.monotonic``, which the processes of a host share."""

    ordinal: int
    pid: int
    thread: int
    #: How many cores the job has, or 0 if that is not known.
    world: int
    #: How many steps have ended, which is also the number of the one in progress.
    step: int
    #: Counts its batches, backward passes and steps, which all cores have in the same order.
    position: int
    moved_at: float
    #: The seconds that it took to come to its last backward pass, after which a core may wait for the others.
    lead_time: float = -1.0
    #: When XLA was last seen to compile, since it moved.
    compiled_at: float = 0.0


class BeatFile:
    """Writes one core's beat. It never raises: the folder has already warned if it cannot be written to."""

    def __init__(self, folder: Path, name: object) -> None:
        self._path = folder / notes.BEAT.of(name)
        self._file = -1

    def mend(self) -> None:
        """Create it, or create it again if the temporary folder was emptied."""
        with contextlib.suppress(OSError):
            if self._file < 0 or not self._path.exists():
                new = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
                if self._file < 0:
                    self._file = new
                else:  # under its old number, which the core's thread may be about to write to
                    os.dup2(new, self._file, inheritable=False)
                    os.close(new)

    def write(self, beat: Beat) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._file, _LAYOUT.pack(*beat), 0)

    def remove(self) -> None:
        file, self._file = self._file, -1
        with contextlib.suppress(OSError):
            os.close(file)
            self._path.unlink()


def read(folder: Path) -> list[Beat]:
    """Return the beats of the processes that are alive, by ordinal."""
    beats = []
    with contextlib.suppress(OSError):
        beats = [_read_one(folder / name) for name in os.listdir(folder) if name.startswith(notes.BEAT.each)]
    return sorted(beat for beat in beats if beat is not None and is_alive(beat.pid))


def of_core(folder: Path, ordinal: int) -> Beat | None:
    return _read_one(folder / notes.BEAT.of(ordinal))


def _read_one(file: Path) -> Beat | None:
    try:
        return Beat(*_LAYOUT.unpack(file.read_bytes()))
    except (OSError, struct.error):
        return None


def of_cores(folder: Path) -> list[Beat]:
    return [beat for beat in read(folder) if beat.ordinal != STARTING]


def slowest(beats: list[Beat]) -> int | None:
    """Return the core that took longest to come to its backward pass. Collectives give all the same step time."""
    arrived = [beat for beat in beats if beat.lead_time >= 0]
    return max(arrived, key=lambda beat: beat.lead_time).ordinal if arrived else None
