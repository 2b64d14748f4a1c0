"""Says why a collective failed: on which rank, at which of the user's lines, and what cures it."""

from types import FrameType
from typing import NamedTuple

from lightning_wandb_xla.testing.emulator.collectives import Collective, CollectiveError
from lightning_wandb_xla.testing.emulator.network import PeerGone
from lightning_wandb_xla.testing.emulator.progress import Progress, compare
from lightning_wandb_xla.util import frames

_READ_ON_ALL = "Read the tensor on every core, or call torch_xla.sync() on every core before the read."
_KEEP_ON_ALL = "A collective runs only where its result is used. Keep the result on every core until the next sync."
_CALL_ON_ALL = "Every core must call the same collectives in the same order, with the same shapes and types."


class CollectiveCall(NamedTuple):
    """One rank's call of a collective."""

    rank: int
    collective: Collective
    line: str
    #: How many collectives with the same members the rank had called before this one.
    number: int
    progress: Progress
    #: How often the rank has run it, this time included.
    runs: int = 0
    #: The line of the read that runs it this time, or None for a sync.
    read: str | None = None
    #: The line of an earlier read that ran it, and that some other rank did not make.
    lone_read: str | None = None

    def __str__(self) -> str:
        return f"{self.collective} from {self.line}"


def users_line(*innermost: FrameType | None) -> str:
    """Return the user's line or Lightning's hook from the first stack that has one, and else a library's line."""
    for stack in map(frames.stack_of, innermost):
        if frames.own_place(stack):
            break
    return frames.place(stack)


def require_match(calls: list[CollectiveCall]) -> None:
    """Raise unless the calls that have met fit together. They may come from different lines, as they may on a TPU."""
    first = calls[0]
    for other in calls:
        if first.collective.members == other.collective.members and _order(first) != _order(other):
            behind, ahead = sorted((first, other), key=_order)
            cure = _blame_read(behind) or _KEEP_ON_ALL
            what = f"core {behind.rank} is in {behind}, and core {ahead.rank} has gone on.\n{cure}"
        elif first.collective != other.collective:
            hidden = _hidden_difference(first.collective, other.collective)
            what = f"core {first.rank} is in {first}, and core {other.rank} is in {other}.{hidden}\n{_CALL_ON_ALL}"
        else:
            continue
        raise CollectiveError(f"Mismatched collective: {what}{compare([call.progress for call in calls])}")


def _order(call: CollectiveCall) -> tuple[int, int]:
    return call.number, -call.runs


def _hidden_difference(one: Collective, other: Collective) -> str:
    """Return a sentence on how two collectives differ, if their descriptions do not show it."""
    for name, ours in vars(one).items():
        theirs = getattr(other, name)
        if ours != theirs and str(one) == str(other):
            return f" They differ in {name}: {ours} and {theirs}."
    return ""


def abandoned(call: CollectiveCall, gone: PeerGone) -> str:
    notice = gone.notice
    if notice.failed:
        return notice.how
    message = f"Abandoned collective: core {gone.rank} {notice.how}. Core {call.rank} waits in {call}."
    if not notice.is_healthy:
        return message
    return f"{message}\n{_blame_read(call) or _CALL_ON_ALL}{compare(filter(None, (call.progress, notice.progress)))}"


def _blame_read(call: CollectiveCall) -> str | None:
    line = call.lone_read or call.read
    return line and (
        f"Core {call.rank} ran it by reading a tensor at {line}. A TPU hangs when one core does that alone.\n"
        f"{_READ_ON_ALL}"
    )


def differing_lines(calls: list[CollectiveCall]) -> str:
    """Return a further line if ranks met from different lines. That may be meant, or cause a later failure."""
    first = calls[0]
    for other in calls:
        if other.line != first.line:
            return f"\nEarlier, core {first.rank}'s {first} met core {other.rank}'s from {other.line}."
    return ""
