"""``emulate --diagnose``: examines each core of any script as ``health`` would, and prints the findings at the end."""

import contextlib
import os
import shutil
import textwrap
from collections.abc import Iterator

from lightning_wandb_xla.health import diagnostics
from lightning_wandb_xla.job.folder import SharedFolder, path_for
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.util import process
from lightning_wandb_xla.util.log import log, process_warnings, write

#: With fewer steps than this, recompiles cannot be told from the first compiles: the first step, and the detector's
#: ``WARM_UP``, ``MOST_COMPILING_STEPS`` and ``TRACED_STEPS``.
ENOUGH_STEPS = 15


def new_folder(launchers: int) -> str:
    """Create the folder for the ranks' statuses. Several launchers have one parent, and share it."""
    owner = os.getpid() if launchers == 1 else os.getppid()
    path = path_for(process.unique_name(owner) + "-diagnosis")
    SharedFolder(path).create()
    return path


@contextlib.contextmanager
def examined(path: str, rank: Rank) -> Iterator[None]:
    """Examine the calling thread in the block."""
    job = Job(path, process_warnings)
    followed = diagnostics.RankDiagnostics(job, rank, log.debug)
    try:
        yield
    finally:
        followed.stop()
        examiner = followed.examiner
        if examiner:
            job.folder.write(
                f"steps-{rank.global_rank}-{os.getpid()}", [examiner.training.steps, examiner.evaluation.steps]
            )


def conclude(path: str, launchers: int) -> bool:
    """Print the findings if the other launchers have ended, and return whether this call has printed any."""
    job = Job(path, process_warnings)
    job.folder.write(f"ended-{os.getpid()}")
    if len(job.folder.read_all("ended-")) < launchers or not job.folder.claim("report"):
        return False
    for cause, text in diagnostics.conclude(job.statuses()).items():
        diagnostics.enter(job, cause, text)
    found = diagnostics.entered(job)
    training, evaluation = map(max, zip((0, 0), *job.folder.read_all("steps-").values(), strict=False))
    shutil.rmtree(path, ignore_errors=True)
    count = "1 finding" if len(found) == 1 else f"{len(found) or 'No'} findings"
    write(f"\n{count} in {training} steps of training and {evaluation} of evaluation.\n")
    if max(training, evaluation) < ENOUGH_STEPS:
        write(f"It takes {ENOUGH_STEPS} steps of a loop to find all that is wrong with it.\n")
    for text in found:
        write(textwrap.fill(f"- {text}", 110, subsequent_indent="  ", break_on_hyphens=False) + "\n")
    return bool(found)
