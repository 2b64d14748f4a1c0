"""Finds the first logged value that is not finite, and the rank that had it first."""

import math
from typing import Any, NamedTuple

from lightning_wandb_xla.diagnosis.evidence import Evidence

_MOST_RANKS = 8
_WATCHED = {"gradients_nonfinite/": "the gradient of", "parameters_nonfinite/": "the parameter"}


class Moment(NamedTuple):
    #: How many optimizer steps the core had taken. Unlike a row's own step, it has one meaning for all keys.
    order: int
    step: Any


def check_values(evidence: Evidence, moment: Moment, lines: dict[str, str], values: dict[str, Any]) -> None:
    """Post the core's first value that is not finite. ``lines`` has where each key is logged."""
    for key, value in values.items():
        if type(value) is float and not math.isfinite(value):
            return _post_if_first(evidence, "value", [*moment, str(key), value, lines.get(key)])


def check_watched(evidence: Evidence, moment: Moment, values: dict[str, Any]) -> None:
    """Post the first tensor of a ``watch`` row that is not finite. A gradient comes before the update."""
    for prefix, what in _WATCHED.items():
        for key, count in values.items():
            if key.startswith(prefix) and count:
                return _post_if_first(evidence, "parameter", [*moment, f"{what} {key.removeprefix(prefix)!r}"])


def _post_if_first(evidence: Evidence, kind: str, found: list[Any]) -> None:
    if (earlier := evidence.get("nonfinite").get(kind)) is None or found[0] < earlier[0]:
        evidence.put("nonfinite", kind, found)


def findings(by_core: dict[int, dict[str, Any]], is_whole_job: bool) -> dict[str, str]:
    """Return a finding for the first ``value`` and one for the first ``parameter``, of those that the cores posted."""
    found = {}
    if values := {ordinal: one["value"] for ordinal, one in sorted(by_core.items()) if "value" in one}:
        order, step, key, value, line = min(values.values(), key=lambda one: one[0])
        ranks = [ordinal for ordinal, one in values.items() if one[0] == order]
        names = ", ".join(map(str, ranks[:_MOST_RANKS])) + (" and others" if ranks[_MOST_RANKS:] else "")
        who = f"rank {names} had it first" if len(ranks) == 1 else f"ranks {names} had it at once"
        scope = "" if is_whole_job else ", of this host's ranks"
        where = f", logged at {line}," if line else ""
        found["value"] = (
            f"The first non-finite value: {key!r}{where} was {value} at step {step}, and {who}{scope}. Look at that"
            " batch, for a division by zero or a log of zero, and at the learning rate. It may have begun in a step"
            " that was not logged."
        )
    if parameters := [one["parameter"] for one in by_core.values() if "parameter" in one]:
        _, step, what = min(parameters, key=lambda one: one[0])
        found["parameter"] = f"The first non-finite tensor that watch saw is {what}, at step {step}."
    return found
