"""Follows one rank, and draws conclusions from all ranks' facts. It needs a ``Job``, and no run."""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from lightning_wandb_xla import loop, self_log
from lightning_wandb_xla.client.rows import Values
from lightning_wandb_xla.health import findings, nonfinite, replicas
from lightning_wandb_xla.health.findings import Cost, Finding
from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.job.status import RankStatus
from lightning_wandb_xla.numbers import checks
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.util import xla
from lightning_wandb_xla.util.log import process_warnings

if TYPE_CHECKING:
    from lightning_wandb_xla.health.detector import StepExaminer

#: The patches through which it hears of logged values.
PATCHES = (self_log.patches, checks.patches, checks.xla_patches, nonfinite.patches)
#: The fact in a rank's status that has the findings which it was the first to come to.
_FINDINGS = "findings"
#: The loader is judged over so many steps, or at the end over the few that are left. The first steps compile.
_LOADER_STEPS, _FEWEST_LOADER_STEPS, _FIRST_STEPS = 50, 8, 5
#: It is slow if a step waits for this share of its time, and at least for so many seconds.
_SLOW_SHARE, _SLOW_SECONDS = 0.3, 0.05


class RankDiagnostics(loop.StepTimer):
    """Follows the calling thread's rank until ``stop``. ``say`` gets each of its findings that is new to the host."""

    follows_loop = True
    #: The optimizer steps so far. Unlike ``step``, it does not begin at a checkpoint's.
    steps = 0
    _loader_seconds = 0.0

    def __init__(self, job: Job, rank: Rank, say: Callable[[str], object], ignored: Sequence[str] = ()) -> None:
        self._job, self._rank, self._say, self._ignored = job, rank, say, ignored
        self._sampler = replicas.WeightSampler(job, rank)
        self.values = nonfinite.ValueChecker(job, rank)
        self._find = functools.cache(self._enter)  # a check may come to the same finding in each step
        self._thread = threading.get_ident()
        #: It is there once XLA's runtime is, which a script may start at any time.
        self.examiner: StepExaminer | None = None
        for patches in PATCHES:
            patches.apply(self)
        loop.listen(self)
        self.on_backward()

    def on_backward(self) -> None:
        if self.examiner is None and xla.is_running():
            from lightning_wandb_xla.health.detector import StepExaminer

            self.examiner = StepExaminer(self._find)
            loop.listen(self.examiner)

    before_sync = on_backward

    def _enter(self, finding: Finding) -> None:
        if not findings.is_ignored(finding, self._ignored) and findings.enter(self._job, finding):
            self._add_to_fact(_FINDINGS, finding.cause, finding)
            self._say(finding.text)

    def _add_to_fact(self, name: str, key: str, value: object) -> None:
        self._job.set_fact(self._rank, name, self._job.own_status(self._rank).facts.get(name, {}) | {key: value})

    # What the patches tell it

    def on_finding(self, cause: str, text: str) -> None:
        self._find(Finding(cause, text))

    def on_key_order(self, level: str, keys: list[tuple[str, str]]) -> None:
        if keys:
            self._add_to_fact(checks.KEY_ORDER, level, keys)

    def on_values(self, values: Values, step: int | None, lines: Mapping[str, str]) -> None:
        self.values.add(values, self.steps, self.steps if step is None else step, lines)

    def on_scaled_loss(self) -> None:
        self.values.note_scaler()

    # Steps

    def before_step(self, optimizer: Optimizer) -> None:
        if self._rank.world_size not in (1, None):
            with process_warnings.warn_on_error("compare the replicas' weights"):
                self._sampler.before_step(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self.steps += 1
        self._loader_seconds += self.data_wait
        super().after_step(optimizer)
        if self.steps == _FIRST_STEPS or self.timed_steps == _LOADER_STEPS:
            self._judge_loader()

    def _judge_loader(self) -> None:
        steps, waited, self._loader_seconds = self.timed_steps, self._loader_seconds, 0
        step_time = self.take_step_time() or 0
        if steps >= _FEWEST_LOADER_STEPS and waited / steps > max(_SLOW_SECONDS, _SLOW_SHARE * step_time):
            text = (
                f"Training waits for the data loader for {waited / steps / step_time:.0%} of each step"
                f" ({waited:.1f} s in {steps} steps). Give the DataLoader more num_workers, with"
                " persistent_workers=True, or prepare the data beforehand."
            )
            self._find(Finding("loader", text, Cost.SECONDS, waited))

    def stop(self) -> None:
        if self._thread == threading.get_ident():  # only the rank's own thread may use its device
            self.values.check_waiting(is_last=True)
        loop.forget(self)
        for patches in PATCHES:
            patches.release(self)
        self._judge_loader()
        if self.examiner:
            self.examiner.stop()


def conclude(statuses: dict[int, RankStatus], ignored: Sequence[str]) -> list[Finding]:
    """Return what the facts of these ranks show."""

    def facts(name: str) -> dict[int, Any]:
        return {rank: statuses[rank].facts[name] for rank in sorted(statuses) if name in statuses[rank].facts}

    ranks = [status.rank for status in statuses.values() if status.rank]
    is_whole_job = all(not rank.has_other_hosts or rank.world_size == len(ranks) for rank in ranks)
    texts = {
        replicas.WEIGHTS: replicas.finding(facts(replicas.WEIGHTS)),
        checks.KEY_ORDER: checks.key_order_finding(facts(checks.KEY_ORDER)),
        nonfinite.VALUE: nonfinite.value_finding(facts(nonfinite.VALUE), is_whole_job),
        nonfinite.PARAMETER: nonfinite.parameter_finding(facts(nonfinite.PARAMETER)),
    }
    found = [Finding(*fields) for own in facts(_FINDINGS).values() for fields in own.values()]
    together = itertools.starmap(Finding, texts.items())
    return found + [finding for finding in together if finding.text and not findings.is_ignored(finding, ignored)]
