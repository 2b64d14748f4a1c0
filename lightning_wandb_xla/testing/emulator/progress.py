"""How far an emulated rank has come. A collective's error gives it, since uneven data is a common cause."""

import collections
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from lightning_wandb_xla import loop
from lightning_wandb_xla.util import frames

#: The ranks are compared over so many of their last passes through a loader.
_KEPT_PASSES = 8
#: Lightning's functions that follow the last batch of a pass.
_EPOCH_ENDS = (("fit_loop.py", "on_advance_end"), ("evaluation_loop.py", "on_run_end"))


class Progress(NamedTuple):
    rank: int
    steps: int
    #: For the number of each pass through a loader, how many batches it has given.
    batches: dict[int, int]
    #: Whether the last of those has ended.
    is_exhausted: bool


class ProgressCounter(loop.StepTimer):
    """Counts the optimizer steps and the batches of the thread that it listens to."""

    follows_loop = True
    _is_exhausted = False

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._batches: collections.Counter[int] = collections.Counter()
        self._passes: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()

    def on_batch(self, loader: object, waited: float, is_exhausted: bool) -> None:
        number = self._passes.setdefault(loader, len(self._batches))
        self._batches[number] += not is_exhausted
        self._is_exhausted = is_exhausted

    def now(self, has_returned: bool = False) -> Progress:
        """Return the counts. Lightning asks a loader for no more than its length, so only the stack shows the end."""
        calls = ((frame.f_code.co_filename.rpartition("/")[2], frame.f_code.co_name) for frame in frames.outwards())
        has_ended = self._is_exhausted or has_returned or any(call in _EPOCH_ENDS for call in calls)
        return Progress(self._rank, self.step, dict(list(self._batches.items())[-_KEPT_PASSES:]), has_ended)


def compare(progress: Iterable[Progress]) -> str:
    r"""Return further lines on the ranks' steps, and on a rank that has run out of batches, if there is a loop.

    >>> compare([Progress(0, 3, {1: 4}, False), Progress(1, 3, {1: 3}, True)]).splitlines()[2][:63]
    'Core 1 ran out of batches after 3, where core 0 had at least 4.'
    """
    ranks = sorted(progress)
    if not any(one.steps or one.batches for one in ranks):
        return ""
    steps = ", ".join(f"core {one.rank} is at step {one.steps}" for one in ranks)
    return f"\n{steps.capitalize()}.{_ran_out(ranks)}"


def _ran_out(ranks: list[Progress]) -> str:
    for number in sorted(set.intersection(*(set(one.batches) for one in ranks))):
        most = max(ranks, key=lambda one: one.batches[number])
        for one in ranks:
            has_ended = one.is_exhausted or number + 1 in one.batches
            if has_ended and one.batches[number] < most.batches[number]:
                return (
                    f"\nCore {one.rank} ran out of batches after {one.batches[number]}, where core {most.rank} had"
                    f" at least {most.batches[number]}. Give every core the same number of batches."
                )
    return ""
