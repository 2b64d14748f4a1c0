"""Hands each of torch-xla's collectives to the emulator.

The CPU's own collectives know one process only, so they abort or give wrong numbers. We replace the native functions
and leave the Python above them as it is, with its checks, its bucketing and ``torch.distributed``'s ``xla`` backend.
That backend's ``barrier`` does nothing, on a TPU too.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

#: Takes the collective's name, the tensors, and its settings by keyword.
Run = Callable[..., list[Tensor]]
_libraries: list[torch.library.Library] = []  # A library's kernels go when it is collected.


def substitute(run: Run) -> None:
    """Send each of this process's collectives to ``run``."""
    import torch_xla

    def reduce(op: str, tensors: list[Tensor], scale: float, groups: Any, *_: Any) -> list[Tensor]:
        return run("all_reduce", tensors, groups=groups, op=op, scale=scale)

    def gather(tensors: list[Tensor], dim: int, count: int, groups: Any, *_: Any) -> list[Tensor]:
        return run("all_gather", tensors, groups=groups, concat=dim, count=count)

    def scatter(op: str, tensors: list[Tensor], scale: float, dim: int, count: int, groups: Any, *_: Any) -> Any:
        return run("reduce_scatter", tensors, groups=groups, op=op, scale=scale, split=dim, count=count)

    def exchange(tensor: Tensor, split: int, concat: int, count: int, groups: Any, *_: Any) -> Tensor:
        return run("all_to_all", [tensor], groups=groups, split=split, concat=concat, count=count)[0]

    def permute(tensor: Tensor, pairs: Any) -> Tensor:
        return run("collective_permute", [tensor], pairs=tuple(map(tuple, pairs)))[0]

    # The emulator orders collectives itself, so each token goes back as it came.
    natives: dict[str, Callable[..., Any]] = {
        "all_reduce": lambda op, x, *rest: _like(x, reduce(op, [x], *rest)[0]),
        "all_reduce_inplace": lambda op, xs, *rest: _fill(xs, reduce(op, xs, *rest)),
        "all_gather": lambda x, *rest: _like(x, gather([x], *rest)[0]),
        "all_gather_out": lambda out, x, token, *rest: _fill([out], gather([x], *rest), token),
        "all_gather_coalesced": lambda xs, token, *rest: [*map(_like, xs, gather(xs, *rest)), token],
        "all_gather_coalesced_out": lambda outs, xs, token, *rest: _fill(outs, gather(xs, *rest), token),
        "reduce_scatter": lambda op, x, token, *rest: (_like(x, scatter(op, [x], *rest)[0]), token),
        "reduce_scatter_out": lambda op, out, x, token, *rest: _fill([out], scatter(op, [x], *rest), token),
        "reduce_scatter_coalesced": lambda op, xs, token, *rest: [*map(_like, xs, scatter(op, xs, *rest)), token],
        "reduce_scatter_coalesced_out": lambda op, outs, xs, token, *rest: _fill(outs, scatter(op, xs, *rest), token),
        "all_to_all": lambda x, token, *rest: (_like(x, exchange(x, *rest)), token),
        "collective_permute": lambda x, token, pairs: (_like(x, permute(x, pairs)), token),
        "send": functools.partial(_refuse, "xm.send"),
        "recv": functools.partial(_refuse, "xm.recv"),
    }
    for name, function in natives.items():
        setattr(torch_xla._XLAC, f"_xla_{name}", function)

    def whole(group: str) -> int:
        """The size of the job. torch-xla's kernels ignore the group that they are given."""
        world = torch_xla.runtime.world_size()
        if group and distributed_c10d._get_group_size_by_name(group) != world:
            raise NotImplementedError(
                "torch-xla ignores the group of a functional collective, so a TPU would give wrong numbers. "
                "Use the function in torch_xla.core.xla_model, with groups=."
            )
        return world

    def all_reduce(x: Tensor, op: str, group: str) -> Tensor:
        whole(group)
        return reduce(op, [x], 1.0, [])[0]

    def all_to_all_single(x: Tensor, output_sizes: list[int], input_sizes: list[int], group: str) -> Tensor:
        if len({*output_sizes, *input_sizes}) > 1:
            raise NotImplementedError("torch-xla has no all_to_all with parts of unequal size.")
        return exchange(x, 0, 0, whole(group), [])

    # torch's functional collectives reach kernels in C++, and so does xm.all_reduce with its defaults.
    kernels: dict[str, Callable[..., Tensor]] = {
        "all_reduce": all_reduce,
        "all_gather_into_tensor": lambda x, _, group: gather([x], 0, whole(group), [])[0],
        "reduce_scatter_tensor": lambda x, op, _, group: scatter(op, [x], 1.0, 0, whole(group), [])[0],
        "all_to_all_single": all_to_all_single,
    }
    _libraries.append(library := torch.library.Library("_c10d_functional", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of each kernel that is overridden.
        for name, kernel in kernels.items():
            library.impl(name, kernel, "XLA")


def _like(given: Tensor, result: Tensor) -> Tensor:
    """Keep the input's ``requires_grad``, as torch-xla's results do, though no gradient flows through them."""
    return result.requires_grad_() if given.requires_grad else result


def _fill(outputs: list[Tensor], results: list[Tensor], token: Any = None) -> Any:
    """Write the results to the outputs behind autograd's back, as torch-xla does."""
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tuple(outputs)):
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result if result.shape == output.shape else result.reshape(output.shape))
    return token


def _refuse(name: str, *_: Any) -> NoReturn:
    raise NotImplementedError(f"The emulator has no {name}. Use xm.collective_permute, or torch.distributed's own.")
