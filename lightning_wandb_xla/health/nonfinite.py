"""Finds the first logged value that is not finite, and the rank that had it first.

A rank's fact is a list. It begins with how many optimizer steps the rank had taken, which unlike a row's own step has
one meaning for all keys, and ends with a phrase that says what it found.
"""

import math
from collections.abc import Mapping

from lightning_wandb_xla.client.rows import Values

#: The facts in a rank's status, and the causes of their findings.
VALUE, PARAMETER = "nonfinite value", "nonfinite parameter"
_MOST_RANKS = 8
_WATCHED = {"gradients_nonfinite/": "the gradient of", "parameters_nonfinite/": "the parameter"}


def first_value(values: Values, step: int, lines: Mapping[str, str | None]) -> str | None:
    """Describe a row's first value that is not finite. ``lines`` has where each key is logged."""
    for key, value in values.items():
        if type(value) is float and not math.isfinite(value):
            where = f", logged at {lines[key]}," if lines.get(key) else ""
            return f"{key!r}{where} was {value} at step {step}"
    return None


def first_parameter(values: Values, step: int) -> str | None:
    """Describe the first tensor of a ``watch`` row that is not finite. A gradient comes before the update."""
    for prefix, what in _WATCHED.items():
        for key in values:
            if key.startswith(prefix) and values[key]:
                return f"{what} {key.removeprefix(prefix)!r}, at step {step}"
    return None


def value_finding(by_rank: dict[int, tuple[int, str]], is_whole_job: bool) -> str | None:
    if not by_rank:
        return None
    order, what = min(by_rank.values(), key=lambda fact: fact[0])
    ranks = [str(rank) for rank in by_rank if by_rank[rank][0] == order]
    names = ", ".join(ranks[:_MOST_RANKS]) + " and others" * (len(ranks) > _MOST_RANKS)
    who = f"rank {names} had it first" if len(ranks) == 1 else f"ranks {names} had it at once"
    scope = "" if is_whole_job else ", of this host's ranks"
    return (
        f"The first non-finite value: {what}, and {who}{scope}. Look at that batch, for a division by zero or a log of"
        " zero, and at the learning rate. It may have begun in a step that was not logged."
    )


def parameter_finding(by_rank: dict[int, tuple[int, str]]) -> str | None:
    if not by_rank:
        return None
    return f"The first non-finite tensor that watch saw is {min(by_rank.values())[1]}."
