"""``emulate --diagnose``: examines each core of any script as ``health`` would, and prints the findings at the end."""

import contextlib
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from lightning_wandb_xla import loop
from lightning_wandb_xla.health import diagnostics, findings
from lightning_wandb_xla.job.folder import SharedFolder, path_for
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.util import frames, nested, process
from lightning_wandb_xla.util.log import log, process_warnings, write
from lightning_wandb_xla.util.patch import FABRICS, TRAINERS, Patches

#: With fewer steps than this, recompiles cannot be told from the first compiles: the first step, and the detector's
#: ``WARM_UP``, ``MOST_COMPILING_STEPS`` and ``TRACED_STEPS``.
ENOUGH_STEPS = 15
FOUND, UNCHECKED = 1, 2
#: The flags that were given, of ``steps``, ``json`` and ``ignore``.
Options = dict[str, Any]
patches, _step_patches = Patches(), Patches()


def new_folder(launchers: int, options: Options) -> str:
    """Create the folder for the ranks' statuses. Several launchers have one parent, and share it."""
    owner = os.getpid() if launchers == 1 else os.getppid()
    folder = SharedFolder(path_for(process.unique_name(owner) + "-diagnosis"))
    folder.create()
    folder.write("options", options)
    return str(folder.path)


@contextlib.contextmanager
def examined(path: str, rank: Rank) -> Iterator[None]:
    """Examine the calling thread in the block."""
    job = Job(path, process_warnings)
    options = job.folder.read("options")
    followed = diagnostics.RankDiagnostics(job, rank, log.debug, options.get("ignore", ()))
    for needed in (patches, *diagnostics.PATCHES):
        needed.apply_once_imported()
    if "steps" in options:
        _step_patches.apply_once_imported()
        loop.listen(_StepLimit(options["steps"]))
    try:
        yield
    finally:
        followed.stop()
        examiner = followed.examiner
        if examiner and examiner.has_used_device:
            job.folder.write(f"steps-{rank.global_rank}-{os.getpid()}", [followed.steps, examiner.evaluation.steps])


_UNSEEN = "The script may have no logger with health=True, which would see its values."


@patches.wrap(FABRICS, "fabric:Fabric.log_dict", why=_UNSEEN)
@patches.wrap(TRAINERS, "trainer.connectors.logger_connector.logger_connector:_LoggerConnector.log_metrics", _UNSEEN)
@patches.wrap("lightning_wandb_xla", "session.session:Session.log", why=_UNSEEN)
def _log(original: Callable[..., None], owner: object, metrics: Any, *args: object, **kwargs: object) -> None:
    values = getattr(metrics, "data", metrics)  # a session is given a row
    loop.tell("on_values", values, None, dict.fromkeys(map(str, values), frames.own_place(frames.here())))
    original(owner, metrics, *args, **kwargs)


# --steps


class _StepLimit(loop.LoopListener):
    """Ends the script after so many steps. A Trainer stops as it would early, and so validates once more."""

    follows_loop = True
    _is_in_trainer = False

    def __init__(self, steps: int) -> None:
        self._left = steps

    def after_step(self, optimizer: Optimizer) -> None:
        self._left -= 1
        for frame in frames.outwards() if self._left == 0 else ():
            fit: Any = frame.f_locals.get("self")
            if nested.is_a(fit, "_FitLoop"):
                self._is_in_trainer = fit.trainer.should_stop = True
                fit.trainer.check_val_every_n_epoch = fit.min_epochs = fit.epoch_loop.min_steps = None

    def on_backward(self) -> None:
        if not self._is_in_trainer:
            self.on_fit_end()

    def on_fit_end(self) -> None:
        if self._left <= 0:
            sys.exit(0)


@_step_patches.wrap(TRAINERS, "loops.fit_loop:_FitLoop.on_run_end", why="The script would go on after its fit.")
def _end_fit(original: Callable[[object], None], fit: object) -> None:
    original(fit)
    loop.tell("on_fit_end")


@_step_patches.wrap(TRAINERS, "loops.evaluation_loop:_EvaluationLoop.max_batches", why="Validation must be short.")
def _max_batches(original: Callable[[object], list[float]], evaluation: object) -> list[float]:
    return [min(batches, ENOUGH_STEPS + 2) for batches in original(evaluation)]


# The report


def conclude(path: str, launchers: int) -> int:
    """Print the findings if the other launchers have ended, and return the exit code. The others return 0."""
    job = Job(path, process_warnings)
    job.folder.write(f"ended-{os.getpid()}")
    if len(job.folder.read_all("ended-")) < launchers or not job.folder.claim("report"):
        return 0
    options, counts = job.folder.read("options"), job.folder.read_all("steps-").values()
    for finding in diagnostics.conclude(job.statuses(), options.get("ignore", ())):
        findings.enter(job, finding)
    found = [finding.text for finding in findings.entered(job)]
    training, evaluation = map(max, zip((0, 0), *counts, strict=False))
    shutil.rmtree(path, ignore_errors=True)
    unchecked = None
    if not counts:
        unchecked = "The script never used XLA, so its steps were not checked. Have it train on the TPU accelerator."
    elif (training or evaluation) < ENOUGH_STEPS:
        unchecked = f"That is too few: it takes {ENOUGH_STEPS} steps of a loop to find all that is wrong with it."
    count = "1 finding" if len(found) == 1 else f"{len(found) or 'No'} findings"
    lines = [f"\n{count} in {training} steps of training and {evaluation} of evaluation.", unchecked]
    lines += [textwrap.fill(f"- {text}", 110, subsequent_indent="  ", break_on_hyphens=False) for text in found]
    write("\n".join(filter(None, lines)) + "\n")
    if "json" in options:
        report = {
            "training_steps": training,
            "evaluation_steps": evaluation,
            "unchecked": unchecked,
            "findings": [{"text": text, "places": list(map(":".join, frames.PLACE.findall(text)))} for text in found],
        }
        os.makedirs(os.path.dirname(options["json"]), exist_ok=True)
        Path(options["json"]).write_text(json.dumps(report, indent=2))
    return FOUND if found else UNCHECKED * bool(unchecked)
