"""Says why a collective failed: on which core, at which of the user's lines, and what cures it."""

import dataclasses
from types import FrameType

from lightning_wandb_xla.testing.emulator import progress
from lightning_wandb_xla.testing.emulator.collectives import Collective
from lightning_wandb_xla.testing.emulator.network import Absent
from lightning_wandb_xla.testing.emulator.progress import Progress
from lightning_wandb_xla.util import frames as places

_READ_ON_ALL = "Read the tensor on every core, or call torch_xla.sync() on every core before the read."
_KEEP_ON_ALL = "A collective runs only where its result is used. Keep the result on every core until the next sync."
_CALL_ON_ALL = "Every core must call the same collectives in the same order, with the same shapes and types."


@dataclasses.dataclass(frozen=True)
class Arrival:
    """A core in a collective."""

    ordinal: int
    collective: Collective
    line: str
    #: How many collectives with the same members the core had called before this one.
    number: int
    progress: Progress
    #: How often the core has run it, this time included.
    runs: int = 0
    #: The line of the read that runs it this time, or None for a sync.
    read: str | None = None
    #: The line of an earlier read that ran it, and that some other core did not make.
    lone_read: str | None = None

    def __str__(self) -> str:
        return f"{self.collective} from {self.line}"

    def again(self, read: str | None) -> "Arrival":
        return dataclasses.replace(self, runs=self.runs + 1, read=read)

    def having_met(self, arrivals: list["Arrival"]) -> "Arrival":
        """Note a read that another core did not make. It does harm only once this core repeats the collective."""
        if self.read and any(other.read != self.read for other in arrivals):
            return dataclasses.replace(self, lone_read=self.read)
        return self


def users_line(*frames: FrameType | None) -> str:
    """Return the user's line or Lightning's hook from the first stack that has one, and else a library's line."""
    stacks = [places.stack_of(frame) for frame in frames]
    return next(filter(None, map(places.own_place, stacks)), None) or places.place(stacks[-1])


def mismatch(arrivals: list[Arrival]) -> str | None:
    """What is wrong with a meeting, if anything. Cores may come from different lines, as they may on a TPU."""
    first = arrivals[0]
    for other in arrivals[1:]:
        if first.collective.members == other.collective.members and _order(first) != _order(other):
            what = _left_behind(*sorted((first, other), key=_order))
        elif first.collective != other.collective:
            what = f"{_difference(first, other)}\n{_CALL_ON_ALL}"
        else:
            continue
        return "\n".join([f"Mismatched collective: {what}", *progress.compare([one.progress for one in arrivals])])
    return None


def _order(arrival: Arrival) -> tuple[int, int]:
    return arrival.number, -arrival.runs


def _left_behind(behind: Arrival, ahead: Arrival) -> str:
    cure = _blame_read(behind) or _KEEP_ON_ALL
    return f"core {behind.ordinal} is in {behind}, and core {ahead.ordinal} has gone on.\n{cure}"


def _difference(one: Arrival, other: Arrival) -> str:
    where = f"core {one.ordinal} is in {one}, and core {other.ordinal} is in {other}."
    if str(one.collective) != str(other.collective):
        return where
    ours, theirs = dataclasses.asdict(one.collective), dataclasses.asdict(other.collective)
    name = next(name for name in ours if ours[name] != theirs[name])
    return f"{where} They differ in {name}: {ours[name]} and {theirs[name]}."


def abandoned(arrival: Arrival, absent: Absent) -> str:
    how = absent.farewell.how
    if absent.farewell.failed:
        return how
    message = f"Abandoned collective: core {absent.ordinal} {how}. Core {arrival.ordinal} waits in {arrival}."
    if not absent.farewell.is_healthy:
        return message
    cores = [one for one in (arrival.progress, absent.farewell.progress) if one is not None]
    return "\n".join([message, _blame_read(arrival) or _CALL_ON_ALL, *progress.compare(cores)])


def _blame_read(arrival: Arrival) -> str | None:
    if line := arrival.lone_read or arrival.read:
        cause = f"Core {arrival.ordinal} ran it by reading a tensor at {line}."
        return f"{cause} A TPU hangs when one core does that alone.\n{_READ_ON_ALL}"
    return None


def parting(arrivals: list[Arrival]) -> str | None:
    """Say so if cores met from different lines. That may be meant, or cause a failure that shows only later."""
    first = arrivals[0]
    for other in arrivals[1:]:
        if other.line != first.line:
            return f"Earlier, core {first.ordinal}'s {first} met core {other.ordinal}'s from {other.line}."
    return None
