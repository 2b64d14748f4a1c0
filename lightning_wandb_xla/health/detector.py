"""Decides from XLA's counters when one loop has a problem that is worth a trace, and what to say after it.

Guaranteed: no trace is asked for before a counter has shown a problem, and each problem gets a bounded number.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

from lightning_wandb_xla.diagnosis import causes
from lightning_wandb_xla.diagnosis.causes import Step
from lightning_wandb_xla.upstream import torch, xla_counters

#: Every job compiles in its first steps, and in a few later ones: a smaller last batch, a watched step, a checkpoint.
WARM_UP, MOST_COMPILING_STEPS = 5, 6
TRACED_STEPS, MOST_TRACES = 3, 2
#: To count reads is slow, so it is done in the first few of every so many steps.
_COUNTED, _COUNTING_PERIOD = 16, 256
#: A loop reads in most steps if it has in so many of so many.
_READING, _RECENT = 5, 8
_RECOMPILES, _READS = "recompiles", "reads"
_COMPILED = "To have the line named, run a few steps with TORCHDYNAMO_DISABLE=1: compiled code is not traced."
_NOT_SEEN = "The line did not show in the steps that were traced."


class Counts(NamedTuple):
    """XLA's counters, which are those of the whole process."""

    compiles: int
    graphs: int
    fallbacks: dict[str, int]
    reads: int | None

    @classmethod
    def now(cls, with_reads: bool) -> "Counts":
        reads = xla_counters.reads() if with_reads else None
        return cls(xla_counters.compiles(), xla_counters.graphs(), xla_counters.fallbacks(), reads)

    def since(self, old: "Counts") -> "Counts":
        moved = {name: count - old.fallbacks.get(name, 0) for name, count in self.fallbacks.items()}
        fallbacks = {name: count for name, count in moved.items() if count > 0}
        reads = None if self.reads is None or old.reads is None else self.reads - old.reads - sum(fallbacks.values())
        return Counts(self.compiles - old.compiles, self.graphs - old.graphs, fallbacks, reads)

    @property
    def has_work(self) -> bool:
        return self.graphs > 0 or bool(self.fallbacks) or (self.reads or 0) > 0


class Suspicion:
    """The problems of one loop, training or evaluation. ``find(cause, text)`` gets each finding."""

    def __init__(self, loop: str, find: Callable[[str, str], None]) -> None:
        self._loop, self._find = loop, find
        self.steps = 0
        self._compiling_steps: list[int] = []
        self._recent_reads: collections.deque[bool] = collections.deque(maxlen=_RECENT)
        self._fallback_steps: collections.Counter[str] = collections.Counter()
        #: The problems that wait for a trace: recompiles, reads, and the names of operations that fall back.
        self._open: set[str] = set()
        self._traces: collections.Counter[str] = collections.Counter()
        self._traced: list[Step] = []
        self._ends_at = ""

    @property
    def wants_reads(self) -> bool:
        return self.steps % _COUNTING_PERIOD < _COUNTED

    @property
    def wants_trace(self) -> bool:
        return bool(self._open)

    @property
    def counters(self) -> list[str]:
        """Those that a trace has to follow."""
        return [xla_counters.ITEM, *self._fallback_steps]

    def add_traced(self, step: Step, ends_at: str) -> None:
        self._traced.append(step)
        self._ends_at = ends_at
        if len(self._traced) == TRACED_STEPS:
            self.conclude()

    def add_counts(self, counts: Counts) -> None:
        self.steps += 1
        if self.steps == 1:  # it may have the model's set-up in it
            return
        if counts.compiles > 0 and self.steps > WARM_UP and self._traces[_RECOMPILES] < MOST_TRACES:
            self._compiling_steps.append(self.steps - 1)
            if len(self._compiling_steps) % MOST_COMPILING_STEPS == 0:
                self._suspect(_RECOMPILES)
        if counts.reads is not None:
            self._recent_reads.append(counts.reads > 0)
            if sum(self._recent_reads) >= _READING:
                self._recent_reads.clear()
                self._suspect(_READS)
        for operation in counts.fallbacks:
            self._fallback_steps[operation] += 1
            if self._fallback_steps[operation] > 1:
                self._suspect(operation)

    def _suspect(self, problem: str) -> None:
        if problem in self._open or self._traces[problem] >= MOST_TRACES:
            return
        if torch.has_compiled():  # a trace would make it compile again
            return self._give_up(problem, _COMPILED)
        self._open.add(problem)
        self._traced.clear()

    def conclude(self) -> None:
        """Say what the traced steps show, however few they are."""
        problems, steps = sorted(self._open), self._traced
        self._open, self._traced = set(), []
        for problem in problems:
            self._traces[problem] += 1
            if self._name_the_line(problem, steps):
                self._traces[problem] = MOST_TRACES
            elif self._traces[problem] == MOST_TRACES and problem != _READS:  # those were reads of ours, or harmless
                self._give_up(problem, _NOT_SEEN)

    def _name_the_line(self, problem: str, steps: list[Step]) -> bool:
        if problem == _READS:
            found = {f"read {line}": text for line, text in causes.reads(steps, self._loop).items()}
        elif problem == _RECOMPILES:
            text = causes.recompile(steps, self._loop, self._ends_at)
            found = {f"{problem} {self._loop}": text} if text else {}
        else:
            text = causes.fallback(steps, problem)
            found = {problem: text} if text else {}
        for cause, text in found.items():
            self._find(cause, text)
        return bool(found)

    def _give_up(self, problem: str, why: str) -> None:
        self._traces[problem] = MOST_TRACES
        if problem == _READS:
            self._find(f"{problem} {self._loop}", causes.untraced_reads(self._loop, why))
        elif problem == _RECOMPILES:
            self._find(f"{problem} {self._loop}", causes.untraced_recompile(self._loop, self._compiling_steps, why))
        else:
            self._find(problem, causes.untraced_fallback(problem, why))
