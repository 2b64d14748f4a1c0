"""Gets the stacks of a process in which native code holds the GIL, so that it cannot push them itself.

A signal has ``faulthandler`` write them. That reads other threads' frames with no lock, which is safe only while none
of them runs. On a v2 or v3 TPU a held GIL stops both of the process's ranks, so a verdict may name both.
"""

import contextlib
import faulthandler
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from lightning_wandb_xla.util import patch, threads
from lightning_wandb_xla.util.frames import Frame
from lightning_wandb_xla.util.timeouts import timeouts

#: A process ignores this one by default, so it cannot kill one that has no handler.
SIGNAL = signal.SIGURG
#: A process has one handler, which writes to the last of these.
_files: list[TextIO] = []


@contextlib.contextmanager
def dumped_on_signal(folder: Path) -> Iterator[None]:
    """Let ``dump`` get this process's stacks within the block."""
    with (folder / f"stacks-{os.getpid()}").open("a") as file:
        _files.append(file)
        _register()
        yield
        _files.remove(file)
        _register()


def _register() -> None:
    with patch.lock:
        if not _files:
            faulthandler.unregister(SIGNAL)
        elif signal.getsignal(SIGNAL) == signal.SIG_DFL:  # else the script has a use for it
            faulthandler.register(SIGNAL, _files[-1])


def dump(folder: Path, pid: int, thread: int) -> list[Frame]:
    """Return the stack of another process's thread, or nothing if it gives none."""
    file = folder / f"stacks-{pid}"
    with contextlib.suppress(OSError):
        os.truncate(file, 0)
        os.kill(pid, SIGNAL)
        threads.poll(file.read_text, timeouts.stack)
        time.sleep(0.2)  # for the rest of it
        own = "".join(re.findall(rf"hread 0x0*{thread:x} .*\n((?:  .*\n)*)", file.read_text()))
        return [
            Frame(name.encode().decode("unicode_escape"), int(line), function)
            for name, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', own)
        ]
    return []
