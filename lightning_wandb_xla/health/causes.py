"""Reads a few traced steps, and says which line makes XLA recompile, wait or fall back to the CPU."""

import collections
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

from lightning_wandb_xla.diagnosis.trace import Call
from lightning_wandb_xla.upstream import places, xla_counters
from lightning_wandb_xla.upstream.places import Stack

#: The most lines that are named for reads. One cause, such as a metric's checks, tends to have many.
MOST_READS = 5
_INDEXING = ("__getitem__", "__setitem__", "narrow", "select")
_SHAPES = "Pad each batch to one of a few fixed shapes, and use torch.where in place of a boolean mask."
_FIXED_SHAPE = "Use an operation whose result has a fixed shape, or move it out of the step."
_WAITS = "The host waits for the device there, and cannot prepare the next step."
_READ_LESS = "Keep the value on the device: log the tensor itself, branch with torch.where, or read it less often."
#: By a function of Lightning's that is on a read's stack, what makes the read and its cure.
_LIGHTNINGS_READS = {
    "result.py:update": ("sync_dist=True", "Use sync_dist=True only for an epoch's metrics, with on_step=False."),
    "apply_func.py:convert_tensors_to_scalars": (
        "Lightning, for a logger or the progress bar",
        "XlaSafeWandbLogger takes that read out of the step. Or log less often, and without prog_bar=True.",
    ),
}


class Step(NamedTuple):
    calls: list[Call]
    has_synced: bool
    has_compiled: bool


#: A call's stack and name, which are the same in each step.
Site = tuple[Stack, str]


def _site(call: Call) -> Site:
    return call.stack, call.name


def _by_site(step: Step) -> dict[Site, list[Call]]:
    found = collections.defaultdict(list)
    for call in step.calls:
        found[_site(call)].append(call)
    return found


def _in_most(steps: list[Step], test: Callable[[Call], bool]) -> list[Site]:
    """Return the sites at which a call passes the test in more than half of the steps, in their order."""
    sites = (dict.fromkeys(_site(call) for call in step.calls if test(call)) for step in steps)
    counts = collections.Counter(itertools.chain(*map(list, sites)))
    return [site for site, count in counts.items() if count > len(steps) / 2]


# Recompiles


def recompile(steps: list[Step], loop: str, ends_at: str) -> str | None:
    """Return why these steps have different graphs, or None if they have not, or it does not show."""
    if len(steps) < 2 or not any(step.has_compiled for step in steps):
        return None
    pairs = list(itertools.pairwise(map(_by_site, steps)))
    inputs, counts = ([compare(*pair) for pair in pairs] for compare in (_changed_inputs, _changed_counts))
    no_sync = None
    if not any(step.has_synced for step in steps):
        no_sync = (
            f"no sync ends the step at {ends_at}, so each graph holds all the earlier steps too. Call"
            " torch_xla.sync() after each step, or take the batches from an MpDeviceLoader."
        )
    # What differs only once may be an epoch's last batch.
    once = next(filter(None, (_in_all([changes]) for changes in inputs)), None)
    cause = _in_all(inputs) or no_sync or _in_all(counts) or once
    return cause and f"XLA keeps recompiling in {loop}: {cause}"


def untraced_recompile(loop: str, steps: list[int], why: str) -> str:
    numbers = ", ".join(map(str, steps))
    return f"XLA keeps recompiling in {loop}: it did at steps {numbers}. {why} Look for a changing shape or index."


def _in_all(changes: list[dict[Site, str]]) -> str | None:
    """Return the first change that each pair of steps has. One at a line of the user's comes before Lightning's own."""
    sites = [site for site in changes[-1] if all(site in other for other in changes)]
    first = next((site for site in sites if places.has_users_line(site[0])), sites[0] if sites else None)
    return None if first is None else changes[-1][first]


def _changed_inputs(before: dict[Site, list[Call]], after: dict[Site, list[Call]]) -> dict[Site, str]:
    changes = {}
    for site, calls in after.items():
        pairs = zip(before.get(site, ()), calls, strict=False)
        if text := next(filter(None, itertools.starmap(_difference, pairs)), None):
            changes[site] = text
    return changes


def _difference(old: Call, new: Call) -> str | None:
    if (old.tensors, old.arguments) == (new.tensors, new.arguments):
        return None
    place = places.place_with_library(new.stack)
    for was, now in itertools.zip_longest(old.tensors, new.tensors, fillvalue="no tensor"):
        if was != now:
            return f"{place} got {now} after {was}. {_SHAPES}"
    if new.name in _INDEXING:
        return (
            f"{place} has a changing index, {new.arguments} after {old.arguments}. Keep the index in a tensor of a"
            " fixed shape on the device, as for index_select, or slice before the data goes to the device."
        )
    return (
        f"{place} gave {new.name} the arguments ({new.arguments}) after ({old.arguments}). They are a part of the"
        " graph, so keep them the same in each step, or use a few fixed values."
    )


def _changed_counts(before: dict[Site, list[Call]], after: dict[Site, list[Call]]) -> dict[Site, str]:
    counts = {site: (len(before.get(site, ())), len(after.get(site, ()))) for site in {**after, **before}}
    return {
        (stack, name): f"{places.place_with_library(stack)} ran {now} times in one step, after {was} in the one"
        " before. Run the same operations in each step, and choose among their results with torch.where."
        for (stack, name), (was, now) in counts.items()
        if was != now
    }


# Reads


def reads(steps: list[Step], loop: str) -> dict[str, str]:
    """Return a finding for each of the user's lines that reads a tensor in most steps, by that line."""
    named = _in_most(steps, lambda call: call.is_read)
    # An operation may read inside. That is the second choice, since the counter is also the sibling thread's.
    found: dict[str, str] = {}
    for stack, name in named or _in_most(steps, lambda call: xla_counters.ITEM in call.counted):
        if len(found) < MOST_READS and not _is_prediction_result(stack):
            how, cure = _how_and_cure(stack, name)
            finding = f"{places.place_with_library(stack)} reads a tensor in most steps of {loop} ({how})."
            found.setdefault(places.place(stack), f"{finding} {_WAITS} {cure}")
    return found


def untraced_reads(loop: str, why: str) -> str:
    return f"Something reads a tensor in most steps of {loop}. {why} {_READ_LESS}"


def _how_and_cure(stack: Stack, name: str) -> tuple[str, str]:
    for frame in itertools.takewhile(lambda frame: not frame.is_users, stack):
        found = _LIGHTNINGS_READS.get(f"{os.path.basename(frame.file)}:{frame.name}")
        if found and "lightning" in (frame.in_library or ""):
            return found
    return name, _READ_LESS


def _is_prediction_result(stack: Stack) -> bool:
    """Whether Lightning fetches what ``predict`` is to return, which is no fault."""
    callers = [frame.file for frame in stack if "/loops/" in frame.file or frame.is_users or "/trainer/" in frame.file]
    return bool(callers) and callers[0].endswith("/loops/prediction_loop.py")


# Fallbacks


def fallback(steps: list[Step], operation: str) -> str | None:
    """Return the finding for one of XLA's names such as ``aten::_unique2``, or None if these steps did not run it."""
    sites = _in_most(steps, lambda call: operation in call.counted)
    word = operation.removeprefix("aten::").strip("_0123456789")
    if not sites:
        return None
    stack, _ = next((site for site in sites if word in site[1]), sites[0])
    return untraced_fallback(f"{places.place_with_library(stack)}: {operation}", "")


def untraced_fallback(operation: str, why: str) -> str:
    parts = (
        f"{operation} falls back to the CPU, since XLA has no form of it. Each call waits for the device and copies"
        " its tensors there and back.",
        why,
        _FIXED_SHAPE,
    )
    return " ".join(filter(None, parts))
