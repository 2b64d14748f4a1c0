"""How the watchdog gets the stacks of another process.

A thread of that process answers. If native code holds the GIL it cannot, and then a signal has ``faulthandler`` write
them. That is the second choice, since it reads other threads' frames with no lock: safe only while none of them runs.
On a v2 or v3 TPU a held GIL stops both of the process's cores, so a verdict may name both.
"""

import contextlib
import faulthandler
import os
import re
import signal
import threading
import time
from pathlib import Path
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.features.monitor.beats import Beat
from lightning_wandb_xla.features.monitor.verdict import Sighting
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.upstream import places, python
from lightning_wandb_xla.upstream.places import Frame

#: A process ignores this one by default, so it cannot kill one that has no handler.
SIGNAL = signal.SIGURG
ANSWER_DEADLINE = 2.0
#: A core that was seen to compile so many seconds ago is taken to do so still.
_RECENTLY = 1.0

_lock = threading.Lock()
#: Those that are open. A process has one handler, which writes to the last one's file.
_answerers: list["Answerer"] = []


def _dump_file(folder: SharedFolder, pid: int) -> Path:
    return folder.path / notes.DUMP.of(pid)


class Answerer:
    """Gives the watchdog the stacks of this core's process when it asks."""

    def __init__(self, folder: SharedFolder) -> None:
        self._folder, self._answered = folder, folder.read(notes.STACKS_WANTED)
        self._file = _dump_file(folder, os.getpid()).open("a")
        with _lock:
            _answerers.append(self)
            _register()

    def answer(self) -> None:
        if (question := self._folder.read(notes.STACKS_WANTED)) != self._answered:
            self._answered = question
            stacks = {thread: places.stack_of(top) for thread, top in python.thread_frames().items()}
            self._folder.post(notes.STACKS.of(os.getpid()), [question, stacks], keep=False)

    def close(self) -> None:
        with _lock:
            _answerers.remove(self)
            _register()
        self._file.close()


def _register() -> None:
    if not _answerers:
        faulthandler.unregister(SIGNAL)
    elif signal.getsignal(SIGNAL) == signal.SIG_DFL:  # else the script has a use for it
        faulthandler.register(SIGNAL, _answerers[-1]._file)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _answerers:
        _answerers.clear()
        _register()


os.register_at_fork(after_in_child=_after_fork)


def ask(folder: SharedFolder, beats: list[Beat]) -> list[Sighting]:
    """Ask the cores' processes for their stacks, and return where each core is. The watchdog calls it."""
    question, pids = time.monotonic(), {beat.pid for beat in beats}
    folder.post(notes.STACKS_WANTED, question, keep=False)

    def answers() -> dict[int, Any]:
        return {pid: note[1] for pid in pids if (note := folder.read(notes.STACKS.of(pid))) and note[0] == question}

    deadline.poll(lambda: len(answers()) == len(pids), ANSWER_DEADLINE)
    found = answers()
    frozen = {pid: pid for pid in pids - found.keys()}
    found |= {pid: _dump(_dump_file(folder, pid), pid) for pid in frozen}
    return [sighting(beat, found[beat.pid].get(str(beat.thread), ()), question, frozen.get(beat.pid)) for beat in beats]


def sighting(beat: Beat, frames: Any, now: float, frozen_in: int | None = None) -> Sighting:
    stack = tuple(Frame(*frame) for frame in frames)
    return Sighting(beat.ordinal, beat.step, beat.position, stack, beat.compiled_at > now - _RECENTLY, frozen_in)


def _dump(file: Path, pid: int) -> dict[str, list[Frame]]:
    text, sizes = "", [0]

    def has_settled() -> bool:
        sizes.append(file.stat().st_size)
        return len(sizes) > 10 and sizes[-1] == sizes[-10] > 0

    with contextlib.suppress(OSError):
        os.truncate(file, 0)
        os.kill(pid, SIGNAL)
        deadline.poll(has_settled, ANSWER_DEADLINE)
        text = file.read_text()
    _, *parts = re.split(r"(?:Current thread|Thread) (0x[0-9a-f]+)", text)
    return {
        str(int(thread, 16)): [
            Frame(name.encode().decode("unicode_escape"), int(line), function)
            for name, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', frames)
        ]
        for thread, frames in zip(parts[::2], parts[1::2], strict=True)
    }
