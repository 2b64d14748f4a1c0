"""What each collective computes for tensors on the host, and how torch-xla's calls of them reach the emulator.

The CPU's own collectives know one process only, so they abort or give wrong numbers. We replace the native functions
and leave the Python above them as it is, with its checks, its bucketing and ``torch.distributed``'s ``xla`` backend.
That backend's ``barrier`` does nothing, on a TPU too.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

from lightning_wandb_xla.testing.emulator.host_call import Spec
from lightning_wandb_xla.util import xla
from lightning_wandb_xla.util.torch import replace_kernels

Groups = Sequence[Sequence[int]]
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
    """All that the ranks must agree on.

    Each rank takes its own part along ``split`` of every member's tensor. It then reduces those with ``op``, or joins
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
        rank: int,
        world_size: int,
        groups: Groups = (),
        count: int | None = None,
        **settings: Any,
    ) -> "Collective":
        """Raises ValueError for a call that XLA would refuse."""
        pairs = settings.get("pairs")
        if pairs is not None:
            if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
                raise ValueError(f"In {name}, a core may be a source once and a target once, unlike in {pairs}.")
            paired = sorted(set().union(*pairs))
            groups = [paired] if rank in paired else [paired, [rank]]
        named = [member for group in groups for member in group]
        if len(set(range(world_size)).intersection(named)) < len(named):
            raise ValueError(f"{name} names a core twice, or one that is not among the {world_size}: {groups}.")
        members = next((tuple(group) for group in groups or [range(world_size)] if rank in group), None)
        if members is None:
            raise ValueError(f"Core {rank} called {name}, and is in none of its groups: {groups}.")
        if count not in (None, len(members)):
            raise ValueError(f"{name} was asked for {count} parts, and its group has {len(members)} cores.")
        return cls(name, members, tuple((tuple(one.shape), one.dtype) for one in tensors), **settings)

    def __post_init__(self) -> None:
        if self.op not in (None, *_REDUCERS):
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
        return f"{self.name}({', '.join(filter(None, [self.op, *tensors]))})"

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

    def result(self, rank: int, parts: list[Tensor]) -> Tensor:
        """Return one rank's result for one input, of which ``parts`` has each member's."""
        if self.pairs is not None:
            sources = (parts[self.members.index(source)] for source, target in self.pairs if target == rank)
            return next(sources, torch.zeros_like(parts[0]))
        if self.split is not None:
            parts = [part.tensor_split(len(parts), self.split)[self.members.index(rank)] for part in parts]
        if self.op is None:
            return torch.cat(parts, self.concat or 0)
        total = functools.reduce(_REDUCERS[self.op], parts)
        return total if self.scale == 1 else (total * self.scale).to(total.dtype)


def substitute(run: Callable[..., list[Tensor]]) -> None:
    """Send each of this process's collectives to ``run``, with its name, its tensors, and its settings by keyword."""

    def reduce(op: str, tensors: list[Tensor], scale: float, groups: Groups, *_: object) -> list[Tensor]:
        return run("all_reduce", tensors, groups=groups, op=op, scale=scale)

    def gather(tensors: list[Tensor], dim: int, count: int, groups: Groups, *_: object) -> list[Tensor]:
        return run("all_gather", tensors, groups=groups, concat=dim, count=count)

    def scatter(
        op: str, tensors: list[Tensor], scale: float, dim: int, count: int, groups: Groups, *_: object
    ) -> list[Tensor]:
        return run("reduce_scatter", tensors, groups=groups, op=op, scale=scale, split=dim, count=count)

    def exchange(tensor: Tensor, split: int, concat: int, count: int, groups: Groups, *_: object) -> list[Tensor]:
        return run("all_to_all", [tensor], groups=groups, split=split, concat=concat, count=count)

    def permute(tensor: Tensor, pairs: Groups) -> list[Tensor]:
        return run("collective_permute", [tensor], pairs=tuple(map(tuple, pairs)))

    # The emulator orders collectives itself, so each token goes back as it came.
    vars(xla.native()).update(
        _xla_all_reduce=lambda op, x, *rest: _like(x, *reduce(op, [x], *rest)),
        _xla_all_reduce_inplace=lambda op, xs, *rest: _fill(xs, reduce(op, xs, *rest)),
        _xla_all_gather=lambda x, *rest: _like(x, *gather([x], *rest)),
        _xla_all_gather_out=lambda out, x, token, *rest: _fill([out], gather([x], *rest), token),
        _xla_all_gather_coalesced=lambda xs, token, *rest: [*map(_like, xs, gather(xs, *rest)), token],
        _xla_all_gather_coalesced_out=lambda outs, xs, token, *rest: _fill(outs, gather(xs, *rest), token),
        _xla_reduce_scatter=lambda op, x, token, *rest: (_like(x, *scatter(op, [x], *rest)), token),
        _xla_reduce_scatter_out=lambda op, out, x, token, *rest: _fill([out], scatter(op, [x], *rest), token),
        _xla_reduce_scatter_coalesced=lambda op, xs, token, *rest: [*map(_like, xs, scatter(op, xs, *rest)), token],
        _xla_reduce_scatter_coalesced_out=lambda op, ys, xs, token, *rest: _fill(ys, scatter(op, xs, *rest), token),
        _xla_all_to_all=lambda x, token, *rest: (_like(x, *exchange(x, *rest)), token),
        _xla_collective_permute=lambda x, token, pairs: (_like(x, *permute(x, pairs)), token),
        _xla_send=lambda *_: _refuse("xm.send"),
        _xla_recv=lambda *_: _refuse("xm.recv"),
    )

    def all_reduce(x: Tensor, op: str, group: str) -> Tensor:
        _whole_size(group)
        return reduce(op, [x], 1.0, [])[0]

    def all_to_all_single(x: Tensor, output_sizes: list[int], input_sizes: list[int], group: str) -> Tensor:
        if len({*output_sizes, *input_sizes}) > 1:
            raise NotImplementedError("torch-xla has no all_to_all with parts of unequal size.")
        return exchange(x, 0, 0, _whole_size(group), [])[0]

    # torch's functional collectives reach kernels in C++, and so does xm.all_reduce with its defaults.
    replace_kernels(
        "_c10d_functional",
        "XLA",
        all_reduce=all_reduce,
        all_gather_into_tensor=lambda x, _, group: gather([x], 0, _whole_size(group), [])[0],
        reduce_scatter_tensor=lambda x, op, _, group: scatter(op, [x], 1.0, 0, _whole_size(group), [])[0],
        all_to_all_single=all_to_all_single,
    )


def _whole_size(group: str) -> int:
    """Return the size of the job. torch-xla's kernels ignore the group that they are given."""
    world_size = xla.runtime().world_size()
    if group and distributed_c10d._get_group_size_by_name(group) != world_size:
        raise NotImplementedError(
            "torch-xla ignores the group of a functional collective, so a TPU would give wrong numbers. "
            "Use the function in torch_xla.core.xla_model, with groups=."
        )
    return world_size


def _like(given: Tensor, result: Tensor) -> Tensor:
    """Keep the input's ``requires_grad``, as torch-xla's results do, though no gradient flows through them."""
    return result.requires_grad_(given.requires_grad)


def _fill(outputs: list[Tensor], results: list[Tensor], token: object = None) -> object:
    """Write the results to the outputs behind autograd's back, as torch-xla does."""
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tuple(outputs)):
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result.reshape(output.shape))
    return token


def _refuse(name: str) -> NoReturn:
    raise NotImplementedError(f"The emulator has no {name}. Use xm.collective_permute, or torch.distributed's own.")
