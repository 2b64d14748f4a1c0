"""What each collective computes, for tensors on the host."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_wandb_xla.testing.emulator.host_call import Spec

_REDUCERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


class CollectiveError(RuntimeError):
    """A collective was mismatched or abandoned. On a TPU this would most likely have been a hang."""


@dataclasses.dataclass(frozen=True)
class Collective:
    """All that the cores must agree on.

    Each core takes its own part along ``split`` of every member's tensor. It then reduces those with ``op``, or joins
    them along ``concat``. With ``pairs`` it takes its source's tensor instead.
    """

    name: str
    members: tuple[int, ...]
    inputs: tuple[Spec, ...]
    op: str | None = None
    scale: float = 1.0
    split: int | None = None
    concat: int | None = None
    pairs: tuple[tuple[int, int], ...] | None = None

    @classmethod
    def of(
        cls,
        name: str,
        tensors: Sequence[Tensor],
        ordinal: int,
        world: int,
        groups: Sequence[Sequence[int]] = (),
        count: int | None = None,
        **settings: Any,
    ) -> "Collective":
        """Raises ValueError for a call that XLA would refuse."""
        if (pairs := settings.get("pairs")) is not None:
            if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
                raise ValueError(f"In {name}, a core may be a source once and a target once, unlike in {pairs}.")
            paired = sorted({core for pair in pairs for core in pair})
            groups = [paired] if ordinal in paired else [paired, [ordinal]]
        named = [core for group in groups for core in group]
        if len(set(named)) < len(named) or not set(named) <= set(range(world)):
            raise ValueError(f"{name} names a core twice, or one that is not among the {world}: {groups}.")
        members = next((tuple(group) for group in groups or [range(world)] if ordinal in group), None)
        if members is None:
            raise ValueError(f"Core {ordinal} called {name}, and is in none of its groups: {groups}.")
        if count not in (None, len(members)):
            raise ValueError(f"{name} was asked for {count} parts, and its group has {len(members)} cores.")
        return cls(name, members, tuple((tuple(one.shape), one.dtype) for one in tensors), **settings)

    def __post_init__(self) -> None:
        if self.op is not None and self.op not in _REDUCERS:
            raise ValueError(f"XLA has no reduction {self.op!r}. Use one of {', '.join(_REDUCERS)}.")
        for shape, dtype in self.inputs:
            if self.op in ("and", "or") and (dtype.is_floating_point or dtype.is_complex):
                raise ValueError(f"The reduction {self.op!r} needs integers or booleans, and got {dtype}.")
            if any(dim is not None and not -len(shape) <= dim < len(shape) for dim in (self.split, self.concat)):
                raise ValueError(f"{self} names a dimension that its tensor does not have.")
            if self.split is not None and shape[self.split] % len(self.members):
                raise ValueError(f"{self} cannot split {shape[self.split]} into {len(self.members)} equal parts.")

    def __str__(self) -> str:
        tensors = [f"{str(dtype).removeprefix('torch.')}{list(shape)}" for shape, dtype in self.inputs]
        if len(tensors) > 4:
            tensors[3:] = [f"{len(tensors) - 3} more"]
        return f"{self.name}({', '.join([self.op, *tensors] if self.op else tensors)})"

    def outputs(self) -> list[Spec]:
        specs = []
        for shape, dtype in self.inputs:
            sizes = list(shape)
            if self.split is not None:
                sizes[self.split] //= len(self.members)
            if self.concat is not None:
                sizes[self.concat] *= len(self.members)
            specs.append((tuple(sizes), dtype))
        return specs

    def result(self, ordinal: int, parts: list[Tensor]) -> Tensor:
        """One core's result for one input, of which ``parts`` has each member's."""
        if self.pairs is not None:
            sources = (parts[self.members.index(source)] for source, target in self.pairs if target == ordinal)
            return next(sources, torch.zeros_like(parts[0]))
        if self.split is not None:
            parts = [part.tensor_split(len(parts), self.split)[self.members.index(ordinal)] for part in parts]
        if self.op is None:
            return torch.cat(parts, self.concat or 0)
        total = functools.reduce(_REDUCERS[self.op], parts)
        return total if self.scale == 1 else (total * self.scale).to(total.dtype)
