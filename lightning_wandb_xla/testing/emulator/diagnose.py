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
from lightning_wandb_xla.util import log, process

#: With fewer steps than this, recompiles cannot be told from the first compiles: the first step, and the detector's
#: ``WARM_UP``, ``MOST_COMPILING_STEPS`` and ``TRACED_STEPS``.
ENOUGH_STEPS = 15


def new_folder(launchers: int) -> str:
    """Create the folder for the ranks' statuses. Several launchers have one parent, and share it."""
    owner = os.getpid() if launchers == 1 else os.getppid()
    path = path_for(f"{process.unique_name(owner)}-diagnosis")
    SharedFolder(path).create()
    return path


@contextlib.contextmanager
def examined(path: str | None, rank: Rank) -> Iterator[None]:
    """Examine the calling thread in the block, if there is a folder for that."""
    if path is None:
        yield
        return
    job = Job(path, log.process_warnings)
    followed = diagnostics.RankDiagnostics(job, rank, say=log.log.debug)
    try:
        yield
    finally:
        followed.stop()
        if followed.examiner:
            steps = [followed.examiner.training.steps, followed.examiner.evaluation.steps]
            job.folder.write(f"steps-{rank.global_rank}-{os.getpid()}", steps)


def conclude(path: str, launchers: int) -> bool:
    """Print the findings if the other launchers have ended, and return whether this call has printed any."""
    job = Job(path, log.process_warnings)
    job.folder.write(f"ended-{os.getpid()}")
    if len(job.folder.read_all("ended-")) < launchers or not job.folder.claim("report"):
        return False
    for cause, text in diagnostics.conclude(diagnostics.by_rank(job)).items():
        diagnostics.enter(job, cause, text)
    found = diagnostics.entered(job)
    training, evaluation = map(max, zip((0, 0), *job.folder.read_all("steps-").values(), strict=True))
    shutil.rmtree(path, ignore_errors=True)
    count = {0: "No findings", 1: "1 finding"}.get(len(found), f"{len(found)} findings")
    log.write(f"\n{count} in {training} steps of training and {evaluation} of evaluation.\n")
    if max(training, evaluation) < ENOUGH_STEPS:
        log.write(f"It takes {ENOUGH_STEPS} steps of a loop to find all that is wrong with it.\n")
    for text in found:
        log.write(textwrap.fill(f"- {text}", 110, subsequent_indent="  ", break_on_hyphens=False) + "\n")
    return bool(found)
