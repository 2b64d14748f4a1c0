"""Says which rank holds the job up, from each rank's step and stack."""

import collections
import re
from typing import NamedTuple

from lightning_wandb_xla.util import frames
from lightning_wandb_xla.util.frames import Stack

MOST_FRAMES, MOST_NAMES = 40, 16
_COMPILING = r"/torch/_inductor/|/torch/_dynamo/(convert_frame|output_graph)|/triton/"
_LOADING = r"/torch/utils/data/|/parallel_loader\.py:next_item$"
#: On XLA the host waits for its device in a sync or a read, and the device waits in the collective.
_WAITING = (
    r"/torch/distributed/|/torch_xla/(torch_xla|core/xla_model)\.py|:_engine_run_backward$"
    r"|/lightning_wandb_xla/(xla/|loop\.py:_sync$)"
)
#: These have no frame of their own.
_READING = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")

COMPILE, DATA, WAIT, OTHER = "compile", "data", "wait", "other"


class RankLocation(NamedTuple):
    """Where one rank is while the job makes no progress."""

    rank: int
    step: int
    #: Which of two ranks is ahead, also within a step.
    position: int
    #: Empty if the rank has moved lately, or its process could not say.
    stack: Stack
    #: XLA is compiling a graph in the rank's process.
    is_compiling: bool = False
    #: The id of its process, if native code holds the GIL there. Each of its threads has then stopped just anywhere.
    pid_holding_gil: int | None = None

    @property
    def place(self) -> str:
        return frames.place(self.stack)

    @property
    def outside_ours(self) -> Stack:
        """The stack without our own wrappers, in which the writer waits at another line than the other ranks."""
        return tuple(frame for frame in self.stack if not frame.is_ours)

    @property
    def doing(self) -> str:
        innermost = self.outside_ours[:1]
        is_reading = any(_READING.search(frame.source) for frame in innermost)
        is_waiting = is_reading or _has(self.stack[:1] + innermost, _WAITING)
        if (self.is_compiling and is_waiting) or _has(self.stack, _COMPILING):
            return COMPILE
        if _has(self.stack, _LOADING):
            return DATA
        return WAIT if is_waiting else OTHER


def _has(stack: Stack, pattern: str) -> bool:
    return any(re.search(pattern, f"{frame.file}:{frame.name}") for frame in stack)


def compiling(ranks: list[RankLocation]) -> str | None:
    """Return a sentence on the ranks that compile, if any do."""
    found = [one for one in ranks if one.doing == COMPILE]
    if not found:
        return None
    return f"{_names(found)} {_verb(found)} compiling, {_where(found)}; a long compile is no hang"


def verdict(ranks: list[RankLocation], world_size: int) -> str:
    """Return one sentence on which rank holds the job up. ``world_size`` counts the ranks of all hosts."""
    charged, charge = blame(ranks, world_size)
    others = sorted(set(ranks) - set(charged))
    state = _state(charged, world_size)
    if others:
        rest = f"the other {len(others)}" if len(others) > 1 else _names(others)
        pronoun = _for_count(charged, "it", "they")
        return f"{_names(charged)} {charge}: {pronoun} {state}; {rest} {_state(others, world_size)}"
    if len(ranks) < world_size and ranks[0].doing == WAIT:
        state += "; the core that holds it up is on another host, or has left"
    return f"{_names(ranks)} {state}"


def blame(ranks: list[RankLocation], world_size: int) -> tuple[list[RankLocation], str]:
    """Return the ranks at fault, and what they have done.

    If some ranks wait in a collective that the others have passed, the smaller side is taken to be the wrong one.
    """
    busy = [one for one in ranks if one.doing != WAIT]
    first_waiting, *later = _waiting_groups(ranks, world_size) or [[]]
    if not all(first_waiting and _has_passed(one, first_waiting[0]) for one in busy):
        first = min(one.position for one in busy)
        frozen = {one.pid_holding_gil for one in busy if one.position == first} - {None}
        behind = [one for one in busy if one.position == first or one.pid_holding_gil in frozen]
        return behind, f"{_verb(behind)} behind"
    ahead = sorted(sum(later, busy))
    if not ahead:
        return ranks, ""
    if len(first_waiting) < len(ahead):
        return first_waiting, "may have called an extra collective"
    either = f", or {_names(first_waiting)} called an extra one" if len(first_waiting) == len(ahead) else ""
    return ahead, f"may have skipped a collective{either}"


def _waiting_groups(ranks: list[RankLocation], world_size: int) -> list[list[RankLocation]]:
    """Group the ranks that wait in one place. The group that is furthest behind comes first."""
    groups = collections.defaultdict(list)
    for one in ranks:
        # The writer waits for its rows while the others run ahead.
        if one.doing == WAIT and not any(frame.is_ours and frame.name == "read" for frame in one.stack):
            # If all wait for another host, the line is chance.
            groups[one.position, len(ranks) == world_size and one.place].append(one)
    # Where two stacks of one step part, the lower line has come first.
    return sorted(
        groups.values(), key=lambda group: (group[0].position, [frame.line for frame in group[0].outside_ours[::-1]])
    )


def _has_passed(one: RankLocation, waiting: RankLocation) -> bool:
    return one.position > waiting.position and not one.pid_holding_gil and bool(one.stack)


def _for_count(ranks: list[RankLocation], singular: str, plural: str) -> str:
    return singular if len(ranks) == 1 else plural


def _names(ranks: list[RankLocation]) -> str:
    more = f" and {len(ranks) - MOST_NAMES} more" if len(ranks) > MOST_NAMES else ""
    return _for_count(ranks, "core ", "cores ") + ", ".join(str(one.rank) for one in ranks[:MOST_NAMES]) + more


def _verb(ranks: list[RankLocation]) -> str:
    return _for_count(ranks, "is", "are")


def _places(ranks: list[RankLocation]) -> str:
    return " and ".join(list(dict.fromkeys(one.place for one in ranks))[:3])


def _where(ranks: list[RankLocation]) -> str:
    first, *later = sorted({one.step for one in ranks})
    steps = f"steps {first} to {later[-1]}" if later else f"step {first}"
    return f"at {steps}, in {_places(ranks)}"


def _state(ranks: list[RankLocation], world_size: int) -> str:
    verb, doing = _for_count(ranks, "waits", "wait"), {one.doing for one in ranks}
    if doing == {WAIT}:
        verb += " for its device" if world_size == 1 else " in a collective"
    elif doing == {DATA}:
        verb += " for the data loader"
    else:
        verb = _verb(ranks)
    return f"{verb} {_where(ranks)}"


def before_start(main_processes: list[RankLocation], arrivals: list[str]) -> str:
    """Return the verdict on a job of which no rank has begun."""
    reasons = [*arrivals, f"no core has arrived, and the main process is in {_places(main_processes)}"]
    return f"the job has not started: {reasons[0]}"


def report(first_line: str, when: str, ranks: list[RankLocation]) -> str:
    """Return the verdict, followed by each group of ranks with its stack."""
    text, groups = f"{first_line}\n{when}\n", collections.defaultdict(list)
    for one in ranks:
        name = f"core {one.rank} at step {one.step}" if one.rank >= 0 else "a main process"
        groups[one.outside_ours].append(name)
    for stack, names in groups.items():
        text += f"\n{', '.join(names)}\n"
        for frame in reversed(stack[:MOST_FRAMES]):
            text += f'  File "{frame.file}", line {frame.line}, in {frame.name}\n    {frame.source[:120]}\n'
    return text
