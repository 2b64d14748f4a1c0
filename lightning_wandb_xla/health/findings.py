"""What a finding is, and the list of them that the processes of one host share."""

import enum
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.util import frames, nested


class Cost(enum.IntEnum):
    """What a fault costs, the worst first. Time is counted in seconds, or where that is not known, in reads a step."""

    WRONG_RESULT, SECONDS, READS = range(3)


class Finding(NamedTuple):
    #: Tells one finding from another.
    cause: str
    text: str
    cost: int = Cost.WRONG_RESULT
    amount: float = 1


def is_ignored(finding: Finding, ignored: Iterable[str]) -> bool:
    """Whether it names a place that one of these has, each a ``PATH`` or a ``PATH:LINE``.

    A finding has a library's path below ``site-packages``, and only the name of a file of the user's.

    >>> [is_ignored(Finding("", "a.py:3 (in lib/b.py:7)"), [one]) for one in ("src/a.py:3", "a.py:30", "lib", "b.py")]
    [True, False, True, True]
    """
    for one in ignored:
        name, _, wanted = one.partition(":")
        path = Path(name)
        for file, line in frames.PLACE.findall(finding.text):
            is_named = f"/{path}/" in f"/{file}/" or f"/{path}".endswith(f"/{file}") or any(path.glob(f"**/{file}"))
            if is_named and wanted in ("", line):
                return True
    return False


def enter(job: Job, finding: Finding) -> bool:
    """Enter a finding in the host's list, and return whether this process is the first to come to its cause."""
    name = f"finding-{nested.checksum(finding.cause)}"
    is_new = not job.folder.read(name) and job.folder.claim(name)
    if is_new:
        job.folder.write(name, finding)
    return is_new


def entered(job: Job) -> list[Finding]:
    """Return the host's findings, the most costly first."""
    found = itertools.starmap(Finding, job.folder.read_all("finding-").values())
    return sorted(found, key=lambda finding: (finding.cost, -finding.amount, finding.text))
