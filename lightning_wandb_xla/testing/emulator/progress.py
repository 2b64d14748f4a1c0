"""How far an emulated core has come. A collective's error gives it, since uneven data is a common cause."""

import dataclasses
import weakref

from torch.optim import Optimizer

from lightning_wandb_xla.util import frames

#: The cores are compared over so many of their last passes through a loader.
_KEPT_PASSES = 8


@dataclasses.dataclass(frozen=True)
class Progress:
    ordinal: int
    steps: int = 0
    #: For the number of each pass through a loader, how many batches it has given.
    batches: dict[int, int] = dataclasses.field(default_factory=dict)
    #: Whether the last of those has ended.
    is_exhausted: bool = False

    def has_ended(self, number: int) -> bool:
        return self.is_exhausted or number + 1 in self.batches


class Counter:
    """Counts the optimizer steps and the batches of the thread that makes it."""

    def __init__(self, ordinal: int) -> None:
        self.progress = Progress(ordinal)
        self._passes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def stop(self) -> None:
        pass

    def after_step(self, optimizer: Optimizer) -> None:
        self.progress = dataclasses.replace(self.progress, steps=self.progress.steps + 1)

    def on_batch(self, loader: object, waited: float, is_exhausted: bool) -> None:
        batches = self.progress.batches
        number = self._passes.setdefault(loader, max(batches, default=0) + 1)
        batches = {**batches, number: batches.get(number, 0) + (not is_exhausted)}
        kept = dict(sorted(batches.items())[-_KEPT_PASSES:])
        self.progress = dataclasses.replace(self.progress, batches=kept, is_exhausted=is_exhausted)

    def now(self, is_past_its_loop: bool) -> Progress:
        """Lightning does not ask a loader for more than its length, so the caller may know better that it has ended."""
        return dataclasses.replace(self.progress, is_exhausted=self.progress.is_exhausted or is_past_its_loop)


def compare(cores: list[Progress]) -> list[str]:
    """Return a line on the cores' steps, and one on a core that has run out of batches. Nothing without a loop.

    >>> compare([Progress(0, 3, {1: 4}), Progress(1, 3, {1: 3}, is_exhausted=True)])[1][:63]
    'Core 1 ran out of batches after 3, where core 0 had at least 4.'
    """
    if not any(core.steps or core.batches for core in cores):
        return []
    cores = sorted(cores, key=lambda core: core.ordinal)
    steps = ", ".join(f"core {core.ordinal} is at step {core.steps}" for core in cores)
    return [f"{steps[0].upper()}{steps[1:]}.", *_ran_out(cores)[:1]]


def _ran_out(cores: list[Progress]) -> list[str]:
    lines = []
    for number in sorted(set.intersection(*(set(core.batches) for core in cores))):
        ended = [core for core in cores if core.has_ended(number)]
        most = max(cores, key=lambda core: core.batches[number])
        for core in (core for core in ended if core.batches[number] < most.batches[number]):
            lines.append(
                f"Core {core.ordinal} ran out of batches after {core.batches[number]}, where core {most.ordinal} had"
                f" at least {most.batches[number]}. Give every core the same number of batches."
            )
    return lines


def is_ending_an_epoch() -> bool:
    ends = (("fit_loop", "on_advance_end"), ("evaluation_loop", "on_run_end"))
    return any((frames.module_of(one).rpartition(".")[2], one.f_code.co_name) in ends for one in frames.outwards())
