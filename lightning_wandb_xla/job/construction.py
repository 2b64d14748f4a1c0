"""Tells, as a logger is constructed, which other processes are constructing the same one.

Loggers are matched by their order of construction. Those that match get the same key, and so share a folder.
"""

import itertools
import os
import threading
from typing import NamedTuple

from lightning_wandb_xla.job.folder import process_name
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.upstream import python

_in_process = itertools.count()


class _InCore(threading.local):
    def __init__(self) -> None:
        self.numbers = itertools.count()


_in_core = _InCore()


class Construction(NamedTuple):
    key: str
    number: int
    #: Whether this is the one whose process ends the run, and not a repeat of it on another core.
    is_first: bool


def as_standalone_job(number: int) -> Construction:
    return Construction(f"{process_name(os.getpid())}-{number}", number, True)


def find() -> Construction:
    parent = process_name(os.getppid())
    core = cores.thread_core() or cores.process_core()
    if core is not None and core.world != 1 and python.in_child():  # inside the function that each core runs
        number = next(_in_core.numbers)
        return Construction(f"{parent}-launch{python.launch_number(core.local)}-{number}", number, core.ordinal == 0)
    number = next(_in_process)
    if python.importing_main_again() or os.environ.get("LOCAL_RANK", "").lstrip("0"):  # the script is run again
        return Construction(f"{parent}-{number}", number, False)
    return as_standalone_job(number)
