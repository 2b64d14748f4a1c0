"""Says why a collective failed: on which core, at which of the user's lines, and what cures it."""

import dataclasses
import os
import sys
from types import FrameType

from lightning_wandb_xla.testing.collectives import Collective
from lightning_wandb_xla.testing.network import Absent

_BELOW = {"torch", "torch_xla", "lightning_wandb_xla", *sys.stdlib_module_names}
_FRAMEWORKS = {
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"),
    *("torchmetrics", "accelerate", "wandb"),
}
_READ_ON_ALL = "Read the tensor on every core, or call torch_xla.sync() on every core before the read."
_CALL_ON_ALL = "Every core must call the same collectives in the same order, with the same shapes and types."


@dataclasses.dataclass(frozen=True)
class Arrival:
    """A core in a collective."""

    ordinal: int
    collective: Collective
    line: str
    #: How many collectives with the same members the core had called before this one.
    number: int
    #: For each time that the core has run it, this one included: the line of the read that ran it, or None for a sync.
    runs: tuple[str | None, ...] = ()

    def __str__(self) -> str:
        return f"{self.collective} from {self.line}"


def users_line(*stacks: FrameType | None) -> str:
    """The innermost line of the user's own code. Failing that, of the framework that acts for the user."""
    lines = []
    for frame in stacks:
        while frame is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in _BELOW:
                line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
                if package not in _FRAMEWORKS:
                    return line
                lines.append(f"{package}'s {line}")
            frame = frame.f_back
    return lines[0] if lines else "an unknown line"


def mismatch(arrivals: list[Arrival]) -> str | None:
    """What is wrong with a meeting, if anything. Cores may come from different lines, as they may on a TPU."""
    first = arrivals[0]
    for other in arrivals[1:]:
        if (first.collective, first.number, len(first.runs)) != (other.collective, other.number, len(other.runs)):
            return f"Mismatched collective: {_difference(first, other)}"
    return None


def _difference(one: Arrival, other: Arrival) -> str:
    where = f"core {one.ordinal} is in {one}, and core {other.ordinal} is in {other}."
    if one.collective.members == other.collective.members and (one.number, len(one.runs)) != (
        other.number,
        len(other.runs),
    ):
        behind, ahead = sorted((one, other), key=lambda arrival: (arrival.number, -len(arrival.runs)))
        shared = ahead.runs if behind.number == ahead.number else ()
        if reads := [line for line in behind.runs if line and line not in shared] or list(filter(None, behind.runs)):
            return (
                f"core {behind.ordinal} is in {behind}, and core {ahead.ordinal} has gone on.\n{_read(behind, reads)}"
            )
        return (
            f"core {behind.ordinal} is in {behind}, which core {ahead.ordinal} has skipped for {ahead}.\n"
            "A collective runs only where its result is used. Keep the result on every core until the next sync."
        )
    for field in dataclasses.fields(Collective):
        ours, theirs = getattr(one.collective, field.name), getattr(other.collective, field.name)
        if ours != theirs and str(one.collective) == str(other.collective):
            return f"{where} They differ in {field.name}: {ours} and {theirs}.\n{_CALL_ON_ALL}"
    return f"{where}\n{_CALL_ON_ALL}"


def abandoned(arrival: Arrival, absent: Absent) -> str:
    if absent.farewell.failed:
        return absent.farewell.how
    how = absent.farewell.how
    message = f"Abandoned collective: core {absent.ordinal} {how}. Core {arrival.ordinal} waits in {arrival}."
    if how.startswith("raised"):
        return message
    reads = list(filter(None, arrival.runs))
    return f"{message}\n{_read(arrival, reads) if reads else _CALL_ON_ALL}"


def _read(arrival: Arrival, reads: list[str]) -> str:
    return (
        f"Core {arrival.ordinal} ran it by reading a tensor at {reads[-1]}. A TPU hangs when one core does that alone."
        f"\n{_READ_ON_ALL}"
    )


def parting(arrivals: list[Arrival]) -> str | None:
    """If cores met from different lines. That may be meant, or be the cause of a failure that shows only later."""
    first = arrivals[0]
    for other in arrivals[1:]:
        if other.line != first.line:
            return f"Earlier, core {first.ordinal}'s {first} met core {other.ordinal}'s from {other.line}."
    return None
