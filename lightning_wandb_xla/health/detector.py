"""Decides from XLA's counters when a loop has a problem that is worth a trace, and what to say after it.

Guaranteed: nothing is traced before a counter has shown a problem, and each problem gets a bounded number of traces.
"""

import collections
import sys
import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch.optim import Optimizer

from lightning_wandb_xla import loop
from lightning_wandb_xla.health import causes
from lightning_wandb_xla.health.causes import Step
from lightning_wandb_xla.health.findings import Cost, Finding
from lightning_wandb_xla.health.trace import Trace
from lightning_wandb_xla.util import frames
from lightning_wandb_xla.util.log import process_warnings
from lightning_wandb_xla.xla import api, counters

#: Every job compiles in its first steps, and in a few later ones: a smaller last batch, a watched step, a checkpoint.
WARM_UP, MOST_COMPILING_STEPS = 5, 6
TRACED_STEPS, MOST_TRACES = 3, 2
#: A job that pads to a few lengths compiles each once. It keeps recompiling only if it does in so many steps, or ends
#: while it still does, and has in this share of them. The step after a validation shows no compile.
_NO_LEVELLING_OFF, _MOST = 20, 0.75
#: To count reads is slow, so it is done in the first few of every so many steps.
_COUNTED, _COUNTING_PERIOD = 16, 256
#: A loop reads in most steps if it has in so many of so many.
_READING, _RECENT = 5, 8
_RECOMPILES, _READS = "recompiles", "reads"
_COMPILED = "To have the line named, run a few steps with TORCHDYNAMO_DISABLE=1: compiled code is not traced. "
_NOT_SEEN = "The line did not show in the steps that were traced. "


class Counts(NamedTuple):
    """XLA's counters, which are those of the whole process."""

    compiles: int
    graphs: int
    fallbacks: collections.Counter[str]
    reads: int | None

    @classmethod
    def now(cls, with_reads: bool) -> "Counts":
        reads = counters.reads() if with_reads else None
        return cls(counters.compiles(), counters.graphs(), collections.Counter(counters.fallbacks()), reads)

    def since(self, old: "Counts") -> "Counts":
        fallbacks, reads = self.fallbacks - old.fallbacks, None
        if self.reads is not None and old.reads is not None:
            reads = max(0, self.reads - old.reads - fallbacks.total())
        return Counts(self.compiles - old.compiles, self.graphs - old.graphs, fallbacks, reads)


def has_compiled() -> bool:
    """Whether ``torch.compile`` has been at work in this process."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0


class ProblemDetector:
    """The problems of one loop, training or evaluation. ``find`` gets each finding."""

    #: Why the loop recompiles, until it is known whether that levels off.
    _recompile_cause = ""

    def __init__(self, loop: str, find: Callable[[Finding], None]) -> None:
        self._loop, self._find = loop, find
        self.steps = 0
        #: The problems that wait for a trace: recompiles, reads, and the names of operations that fall back.
        self.suspected: set[str] = set()
        self.fallback_steps: collections.Counter[str] = collections.Counter()
        self._compiling_steps: list[str] = []
        self._recent_reads: collections.deque[bool] = collections.deque(maxlen=_RECENT)
        self._traces: collections.Counter[str] = collections.Counter()
        self._traced: list[Step] = []

    @property
    def wants_reads(self) -> bool:
        return self.steps % _COUNTING_PERIOD < _COUNTED

    def add_traced(self, step: Step) -> None:
        self._traced.append(step)
        if len(self._traced) == TRACED_STEPS:
            self._conclude()

    def add_counts(self, counts: Counts) -> None:
        self.steps += 1
        if self.steps == 1:  # it may have the model's set-up in it
            return
        if counts.compiles and self.steps > WARM_UP:
            self._compiling_steps.append(str(self.steps - 1))
            if len(self._compiling_steps) % MOST_COMPILING_STEPS == 0:
                self._suspect(_RECOMPILES)
            self._report_recompiles(_NO_LEVELLING_OFF)
        if counts.reads is not None:
            self._recent_reads.append(counts.reads > 0)
            if sum(self._recent_reads) >= _READING:
                self._recent_reads.clear()
                self._suspect(_READS)
        for operation in counts.fallbacks:
            self.fallback_steps[operation] += 1
            if self.fallback_steps[operation] > 1:
                self._suspect(operation)

    def _suspect(self, problem: str) -> None:
        if problem in self.suspected or self._traces[problem] >= MOST_TRACES:
            return
        if has_compiled():  # a trace would make it compile again
            return self._explain(problem, [], _COMPILED)
        self.suspected.add(problem)
        self._traced.clear()

    def stop(self) -> None:
        self._conclude()
        if str(self.steps - 1) in self._compiling_steps:
            self._report_recompiles(_MOST * (self.steps - WARM_UP))

    def _report_recompiles(self, fewest: float) -> None:
        if self._recompile_cause and len(self._compiling_steps) >= fewest:
            seconds = counters.compile_seconds()
            text = (
                f"XLA keeps recompiling in {self._loop} ({seconds:.1f} s of compiles so far): {self._recompile_cause}"
            )
            self._recompile_cause = ""
            self._find(Finding(f"{_RECOMPILES} {self._loop}", text, Cost.SECONDS, seconds))

    def _conclude(self) -> None:
        """Say what the traced steps show, however few they are."""
        problems, steps = sorted(self.suspected), self._traced
        self.suspected, self._traced = set(), []
        for problem in problems:
            self._traces[problem] += 1
            self._explain(problem, steps)
            # Reads that show nowhere were ours, or harmless.
            if self._traces[problem] == MOST_TRACES and problem != _READS:
                self._explain(problem, [], _NOT_SEEN)

    def _explain(self, problem: str, steps: list[Step], why_no_line: str = "") -> None:
        """Give the findings that name a line of these steps, or with ``why_no_line``, one that names none."""
        found, cause = [], None
        if problem == _READS:
            found = causes.reads(steps, self._loop)
            if why_no_line:
                text = f"Something reads a tensor in most steps of {self._loop}. {why_no_line}{causes.READ_LESS}"
                found = [Finding(f"{problem} {self._loop}", text, Cost.READS)]
        elif problem == _RECOMPILES:
            cause = causes.recompile(steps)
            if why_no_line:
                numbers = ", ".join(self._compiling_steps)
                cause = f"it did at steps {numbers}. {why_no_line}Look for a changing shape or index."
            self._recompile_cause = cause or ""
        else:
            line = causes.fallback(steps, problem)
            if line or why_no_line:
                text = (
                    f"{line}{problem} falls back to the CPU, since XLA has no form of it. Each call waits for the"
                    f" device and copies its tensors there and back. {why_no_line}Use an operation whose result has"
                    " a fixed shape, or move it out of the step."
                )
                found = [Finding(problem, text, Cost.READS)]
        if found or cause:
            self._traces[problem] = MOST_TRACES + 1
        for finding in found:
            self._find(finding)


class StepExaminer(loop.LoopListener):
    """Cuts one rank's work into steps of training and of evaluation, counts each, and traces a suspect one.

    A training step ends with the optimizer's. An evaluation step lies between two batches of one loader, with no
    backward pass. In a loop with no loader that we know, the script's own sync or Lightning's hook stands for the
    batch.
    """

    follows_loop = True

    def __init__(self, find: Callable[[Finding], None]) -> None:
        self.training, self.evaluation = ProblemDetector("training", find), ProblemDetector("evaluation", find)
        self._trace: Trace | None = None
        self._traced: ProblemDetector | None = None
        self._at_step = self._at_batch = Counts.now(with_reads=False)
        self._has_synced = False
        self.on_backward()

    @property
    def has_used_device(self) -> bool:
        return self._at_step.graphs > 0 or api.is_eager()

    def on_backward(self) -> None:
        # What has given a batch since the last backward pass.
        self._loaders: weakref.WeakSet[object] = weakref.WeakSet()
        self._stand_in: object = None
        self._has_loader = False

    def after_step(self, optimizer: Optimizer) -> None:
        self.on_backward()
        self._end_step(self.training, True)

    def on_batch(self, loader: object, waited: float, is_exhausted: bool) -> None:
        if self._trace:
            self._trace.note_batch()
        self._end_step(self.evaluation, loader in self._loaders)
        self._loaders.add(loader)
        self._has_loader = not is_exhausted

    def after_sync(self) -> None:
        self._has_synced = True
        self.on_evaluated_batch(_line_that_syncs())

    def on_evaluated_batch(self, source: object = "Lightning") -> None:
        # Of several syncs in a step, the first stands for the batch.
        if source and not self._has_loader and self._stand_in in (None, source):
            self._end_step(self.evaluation, self._stand_in == source)
            self._stand_in = source

    @process_warnings.warn_on_error("examine a step")
    def _end_step(self, detector: ProblemDetector, has_begun: bool) -> None:
        """End a step. A loader's first batch only begins one, and so does a batch that is fetched ahead."""
        now = Counts.now(has_begun and detector.wants_reads)
        counts = now.since(self._at_step)
        if detector is self.evaluation:
            counts, self._at_batch = now.since(self._at_batch), now
            if not has_begun or not any(counts):
                return
        calls = self._trace and self._trace.stop()
        if calls and self._traced is detector:
            detector.add_traced(
                Step(calls, self._has_synced or api.is_eager(), counts.compiles > 0, frames.place_here())
            )
        detector.add_counts(counts)
        self._at_step, self._has_synced, self._traced = now, False, detector
        self._trace = Trace([counters.ITEM, *detector.fallback_steps]) if detector.suspected else None

    def stop(self) -> None:
        loop.forget(self)
        if self._trace:
            self._trace.stop()
        self.training.stop()
        self.evaluation.stop()


def _line_that_syncs() -> tuple[object, int] | None:
    """Return a value for the line that has called ``torch_xla.sync`` or ``mark_step``, if it is the script's own."""
    for frame in frames.outwards():
        package = frames.module_of(frame).partition(".")[0]
        if package == "torch_xla" and frame.f_code.co_name not in ("sync", "mark_step", "wrapped", "wrapper"):
            break
        if package not in ("torch_xla", "lightning_wandb_xla", "typing_extensions", "warnings"):
            return None if "-packages/" in frame.f_code.co_filename else (frame.f_code, frame.f_lineno)
    return None
