"""Follows one rank, and draws conclusions from all ranks' facts. It needs a ``Job``, and no run."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from lightning_wandb_xla import loop
from lightning_wandb_xla.health import nonfinite, replicas
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.job.status import RankStatus
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.util import nested, xla
from lightning_wandb_xla.util.log import process_warnings

if TYPE_CHECKING:
    from lightning_wandb_xla.health.detector import StepExaminer

#: The fact in a rank's status that has its findings on slow steps, by their cause.
_SLOW_STEPS = "slow steps"


class RankDiagnostics(loop.LoopListener):
    """Follows the calling thread's rank until ``stop``. ``say`` gets each of its findings that is new to the host."""

    follows_loop = True

    def __init__(self, job: Job, rank: Rank, say: Callable[[str], object]) -> None:
        self._job, self._rank, self._say = job, rank, say
        self._sampler = replicas.WeightSampler(job, rank)
        #: It is there once XLA's runtime is, which a script may start at any time.
        self.examiner: StepExaminer | None = None
        loop.listen(self)
        self.on_backward()

    def on_backward(self) -> None:
        if self.examiner is None and xla.is_running():
            from lightning_wandb_xla.health.detector import StepExaminer

            self.examiner = StepExaminer(self._find)
            loop.listen(self.examiner)

    before_sync = on_backward

    def _find(self, cause: str, text: str) -> None:
        if enter(self._job, cause, text):
            earlier = self._job.own_status(self._rank).facts.get(_SLOW_STEPS, {})
            self._job.set_fact(self._rank, _SLOW_STEPS, {**earlier, cause: text})
            self._say(text)

    def before_step(self, optimizer: Optimizer) -> None:
        if self._rank.world_size not in (1, None):
            with process_warnings.warn_on_error("compare the replicas' weights"):
                self._sampler.before_step(optimizer)

    def stop(self) -> None:
        loop.forget(self)
        if self.examiner:
            self.examiner.stop()


def conclude(statuses: dict[int, RankStatus]) -> dict[str, str]:
    """Return the text for each cause that the facts of these ranks show."""

    def facts(name: str) -> dict[int, Any]:
        return {rank: statuses[rank].facts[name] for rank in sorted(statuses) if name in statuses[rank].facts}

    ranks = [status.rank for status in statuses.values() if status.rank]
    is_whole_job = all(not rank.has_other_hosts or rank.world_size == len(ranks) for rank in ranks)
    found = {cause: text for own in facts(_SLOW_STEPS).values() for cause, text in own.items()} | {
        replicas.WEIGHTS: replicas.finding(facts(replicas.WEIGHTS)),
        nonfinite.VALUE: nonfinite.value_finding(facts(nonfinite.VALUE), is_whole_job),
        nonfinite.PARAMETER: nonfinite.parameter_finding(facts(nonfinite.PARAMETER)),
    }
    return {cause: text for cause, text in found.items() if text}


def enter(job: Job, cause: str, text: str) -> bool:
    """Enter a finding in the host's list, and return whether this process is the first to come to its cause."""
    name = f"finding-{nested.checksum(cause)}"
    is_new = not job.folder.read(name) and job.folder.claim(name)
    if is_new:
        job.folder.write(name, [time.monotonic(), text])
    return is_new


def entered(job: Job) -> list[str]:
    return [text for _, text in sorted(job.folder.read_all("finding-").values())]
