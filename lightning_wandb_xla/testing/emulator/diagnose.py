"""``emulate --diagnose``: examines each core of any script as ``health`` would, and prints the findings at the end."""

import contextlib
import os
import shutil
import textwrap
from collections.abc import Iterator

from lightning_wandb_xla import notices
from lightning_wandb_xla.diagnosis import evidence, findings, suspicion
from lightning_wandb_xla.diagnosis.examiner import Examiner
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.job.folder import SharedFolder, path_for, process_name
from lightning_wandb_xla.ranks.cores import Core

#: With fewer steps than this, recompiles cannot be told from the first compiles.
_ENOUGH_STEPS = 1 + suspicion.WARM_UP + suspicion.MOST_COMPILING_STEPS + suspicion.TRACED_STEPS


def new_folder(launchers: int) -> str:
    """Create the folder for the evidence. Several launchers have one parent, and share it."""
    folder = SharedFolder(path_for(f"{process_name(os.getpid() if launchers == 1 else os.getppid())}-diagnosis"))
    folder.create()
    return str(folder.path)


@contextlib.contextmanager
def examined(path: str | None, core: Core) -> Iterator[None]:
    """Examine the calling thread in the block, if there is a folder for that."""
    if path is None:
        yield
        return
    folder = SharedFolder(path)
    examiner = Examiner(folder, core, notices.Once(), say=lambda text: None)
    try:
        yield
    finally:
        examiner.stop()
        for name, loop in (("training", examiner.slowness.training), ("evaluation", examiner.slowness.evaluation)):
            if loop.steps:
                examiner.evidence.put("steps", name, examiner.evidence.get("steps").get(name, 0) + loop.steps)


def conclude(path: str, launchers: int) -> bool:
    """Print the findings if the other launchers have ended, and return whether this call has printed any."""
    folder = SharedFolder(path)
    folder.post(notes.EXAMINED.of(os.getpid()), keep=False)
    if len(folder.read_all(notes.EXAMINED.each)) < launchers or not folder.claim(notes.WARNED.of("findings")):
        return False
    for cause, text in findings.from_evidence(folder).items():
        findings.enter(folder, cause, text)
    found, steps = findings.entered(folder), [one.get("steps", {}) for one in evidence.of_all_cores(folder).values()]
    training, evaluation = (max((one.get(name, 0) for one in steps), default=0) for name in ("training", "evaluation"))
    shutil.rmtree(path, ignore_errors=True)
    notices.write(report(found, training, evaluation))
    return bool(found)


def report(found: list[str], training: int, evaluation: int) -> str:
    count = {0: "No findings", 1: "1 finding"}.get(len(found), f"{len(found)} findings")
    lines = ["", f"{count} in {training} steps of training and {evaluation} of evaluation."]
    if max(training, evaluation) < _ENOUGH_STEPS:
        lines.append(f"It takes {_ENOUGH_STEPS} steps of a loop to find all that is wrong with it.")
    for text in found:
        lines.append(textwrap.fill(text, 110, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False))
    return "\n".join(lines) + "\n"
