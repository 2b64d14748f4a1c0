"""Reads a few traced steps, and says which line makes XLA recompile, wait or fall back to the CPU."""

import collections
import itertools
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from lightning_wandb_xla.health.findings import Cost, Finding
from lightning_wandb_xla.health.trace import Call
from lightning_wandb_xla.util import frames
from lightning_wandb_xla.util.frames import Stack
from lightning_wandb_xla.xla import counters

_INDEXING = ("__getitem__", "__setitem__", "narrow", "select")
_SHAPES = "Pad each batch to one of a few fixed shapes, and use torch.where in place of a boolean mask."
READ_LESS = "Keep the value on the device: log the tensor itself, branch with torch.where, or read it less often."
#: By a function of Lightning's that is on a read's stack, what makes the read and its cure.
_LIGHTNINGS_READS = {
    "result.py:update": ("sync_dist=True", "Use sync_dist=True only for an epoch's metrics, with on_step=False."),
    "apply_func.py:convert_tensors_to_scalars": (
        "Lightning, for a logger or the progress bar",
        "XlaSafeWandbLogger takes that read out of the step. Or log less often, and without prog_bar=True.",
    ),
}


#: A call's stack and name, which are the same in each step.
Site = tuple[Stack, str]


class Step(NamedTuple):
    #: In the order of each site's first call.
    calls: dict[Site, list[Call]]
    has_synced: bool
    has_compiled: bool
    #: The line of the optimizer's step or of the next batch.
    ends_at: str


def _in_most(steps: list[Step], test: Callable[[Call], bool]) -> list[Site]:
    """Return the sites at which a call passes the test in more than half of the steps, in their order."""
    counts = collections.Counter(site for step in steps for site in step.calls if any(map(test, step.calls[site])))
    return [site for site in counts if counts[site] > len(steps) / 2]


# Recompiles


def recompile(steps: list[Step]) -> str | None:
    """Return why these steps have different graphs, or None if they have not, or it does not show."""
    if len(steps) < 2 or not any(step.has_compiled for step in steps):
        return None
    pairs = list(itertools.pairwise(steps))
    no_sync = None
    if not any(step.has_synced for step in steps):
        no_sync = (
            f"no sync ends the step at {steps[-1].ends_at}, so each graph holds all the earlier steps too. Call"
            " torch_xla.sync() after each step, or take the batches from an MpDeviceLoader."
        )
    # What differs only once may be an epoch's last batch.
    once = next(filter(None, (_in_all([pair], _changed_input) for pair in pairs)), None)
    return _in_all(pairs, _changed_input) or no_sync or _in_all(pairs, _changed_count) or once


def _in_all(pairs: list[tuple[Step, Step]], change: Callable[[list[Call], list[Call]], str | None]) -> str | None:
    """Return the first change that each pair of steps has. One at a line of the user's comes before Lightning's own."""
    before, after = pairs[-1]
    found: dict[Stack, str | None] = {}
    for site in after.calls | before.calls:
        texts = [change(old.calls.get(site, []), new.calls.get(site, [])) for old, new in pairs]
        if all(texts):
            found.setdefault(site[0], texts[-1])
    for stack in [*filter(frames.has_users_line, found), *found]:
        return f"{frames.place_with_library(stack)} {found[stack]}"
    return None


def _changed_input(before: list[Call], after: list[Call]) -> str | None:
    for old, new in zip(before, after, strict=False):
        for was, now in itertools.zip_longest(old.tensors, new.tensors, fillvalue="no tensor"):
            if was != now:
                return f"got {now} after {was}. {_SHAPES}"
        if old.arguments == new.arguments:
            continue
        if new.name in _INDEXING:
            return (
                f"has a changing index, {new.arguments} after {old.arguments}. Keep the index in a tensor of a"
                " fixed shape on the device, as for index_select, or slice before the data goes to the device."
            )
        return (
            f"gave {new.name} the arguments ({new.arguments}) after ({old.arguments}). They are a part of the"
            " graph, so keep them the same in each step, or use a few fixed values."
        )
    return None


def _changed_count(before: list[Call], after: list[Call]) -> str | None:
    if len(before) == len(after):
        return None
    return (
        f"ran {len(after)} times in one step, after {len(before)} in the one before. Run the same operations in each"
        " step, and choose among their results with torch.where."
    )


# Reads


def reads(steps: list[Step], loop: str) -> list[Finding]:
    """Return a finding for each line, of the user's or of a library's, that reads a tensor in most steps."""
    named = _in_most(steps, lambda call: call.is_read)
    by_place: dict[str, list[Site]] = collections.defaultdict(list)
    # An operation may read inside. That is the second choice, since the counter is also the sibling thread's.
    for site in named or _in_most(steps, lambda call: counters.ITEM in call.counted):
        if not _is_prediction_result(site[0]):
            by_place[frames.place_with_library(site[0])].append(site)
    found = []
    for place, sites in by_place.items():
        how, cure = _how_and_cure(*sites[0])
        count = max(sum(len(step.calls.get(site, ())) for site in sites) for step in steps)
        text = (
            f"{place} reads a tensor in most steps of {loop} ({how}, {count} a step). The host waits for the device"
            f" there, and cannot prepare the next step. {cure}"
        )
        found.append(Finding(f"read {place}", text, Cost.READS, count))
    return found


def _how_and_cure(stack: Stack, name: str) -> tuple[str, str]:
    for frame in itertools.takewhile(lambda frame: not frame.is_users, stack):
        found = _LIGHTNINGS_READS.get(f"{os.path.basename(frame.file)}:{frame.name}")
        if found and "lightning" in str(frame.in_library):
            return found
    return name, READ_LESS


def _is_prediction_result(stack: Stack) -> bool:
    """Whether Lightning fetches what ``predict`` is to return, which is no fault."""
    callers = (frame.file for frame in stack if frame.is_users or re.search("/(loops|trainer)/", frame.file))
    return next(callers, "").endswith("/loops/prediction_loop.py")


# Fallbacks


def fallback(steps: list[Step], operation: str) -> str:
    """Return "<line>: " for the line that runs an operation such as ``aten::_unique2``, or nothing if none does."""
    sites = _in_most(steps, lambda call: operation in call.counted)
    word = operation.removeprefix("aten::").strip("_0123456789")
    if not sites:
        return ""
    stack, _ = max(sites, key=lambda site: word in site[1])
    return f"{frames.place_with_library(stack)}: "
