"""What we can find out about this process and others. It has the private names of ``multiprocessing``."""

import functools
import multiprocessing
import multiprocessing.util
import os
import runpy
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

# Any process


def _status(pid: int) -> list[str]:
    """Return the fields of Linux's ``stat`` file, from the state on. It is empty elsewhere."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


@functools.cache
def _container() -> str:
    """Return a name for the machine and the container within which a process id means something."""
    try:
        return (
            f"{zlib.crc32(Path('/proc/sys/kernel/random/boot_id').read_bytes())}.{os.stat('/proc/self/ns/pid').st_ino}"
        )
    except OSError:
        return ""


def unique_name(pid: int) -> str:
    """Return a name that no other process has had. Ids are reused, and containers that share a disk have the same."""
    return ".".join([str(pid), *_status(pid)[19:20], _container()])


def is_alive(pid: int) -> bool:
    """Whether the process runs. One that has died does not, even if its parent has yet to notice."""
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return _status(pid)[:1] != ["Z"]


def fatal_signal(pid: int) -> int:
    """Return the signal that has killed a process whose parent has yet to notice, or else 0."""
    return sum(map(int, _status(pid)[49:50])) & 0x7F


def is_suspended(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    return _status(pid)[:1] in (["T"], ["t"])


# This process


def is_importing_main() -> bool:
    """Whether this is a spawned child that is still importing the user's script and unpickling its task."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def is_child() -> bool:
    """Whether ``multiprocessing`` has started this process."""
    return multiprocessing.parent_process() is not None or is_importing_main()


def started_by() -> str:
    """Return the module of the function that this child process runs, such as "multiprocessing.pool"."""
    return getattr(getattr(multiprocessing.current_process(), "_target", None), "__module__", "")


def spawn_index() -> int | None:
    """Return this process's index, if ``torch.multiprocessing.spawn`` started it. That sets no variable."""
    if started_by() != "torch.multiprocessing.spawn":
        return None
    return multiprocessing.current_process()._args[1]  # type: ignore[attr-defined]


def launch_number(local_rank: int) -> int:
    """Return a number that the children of one launch share, and those of the parent's other launches do not."""
    process = multiprocessing.current_process()
    if started_by() == "concurrent.futures.process":
        return os.fstat(process._args[0]._reader.fileno()).st_ino  # type: ignore[attr-defined]  # the pool's task pipe
    return process._identity[-1] - local_rank


def at_child_exit(function: Callable[[], None]) -> None:
    """``atexit`` for a ``multiprocessing`` child, which leaves through ``os._exit``."""
    multiprocessing.util.Finalize(None, function, exitpriority=100)


def prepare_script(command: list[str], is_module: bool) -> Callable[[], object]:
    """Set this process up as ``python`` would for a script or a module with its arguments. Return what runs it."""
    sys.argv, script = command, os.path.abspath(command[0])
    if is_module:
        sys.path[0] = os.getcwd()
        return functools.partial(runpy.run_module, command[0], run_name="__main__", alter_sys=True)
    if not os.path.exists(script):
        sys.exit(f"There is no script {command[0]!r}. For a module, use -m.")
    sys.path[0] = os.path.dirname(script)
    return functools.partial(runpy.run_path, script, run_name="__main__")


def is_interactive() -> bool:
    return hasattr(sys, "ps1")


def uncaught_error() -> BaseException | None:
    """Return the exception that is ending the script. A prompt would keep that of any earlier mistake."""
    if is_interactive():
        return None
    return getattr(sys, "last_value", None)
