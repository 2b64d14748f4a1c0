"""Four cores call each collective, and compare the result with plain torch's. The arguments name the suites."""

import os
import sys
import threading

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_xla
import torch_xla.core.xla_model as xm
from common import note

ALL = torch.randint(1, 9, (4, 4, 8), generator=torch.Generator().manual_seed(0)).float()
GROUPS = [[2, 0], [1, 3]]  # The order within a group matters.


def through_xla_model(rank):
    """Yields a name, what the emulator gave, and what is right."""
    x, group = ALL[rank].to("xla"), next(group for group in GROUPS if rank in group)
    for name, groups, parts, at in (("all", None, ALL, rank), ("groups", GROUPS, ALL[group], group.index(rank))):
        n, total, joined = len(parts), parts.sum(0), torch.cat(list(parts), 1)
        free = {"groups": groups, "pin_layout": False}
        for op, right in {"sum": total, "mul": parts.prod(0), "min": parts.amin(0), "max": parts.amax(0)}.items():
            yield f"{op} {name}", xm.all_reduce(op, x, groups=groups), right
        yield f"and {name}", xm.all_reduce("and", x > 2, groups=groups), (parts > 2).all(0)
        yield f"or {name}", xm.all_reduce("or", x > 6, groups=groups), (parts > 6).any(0)
        mixed = [x.T * 1, x.bfloat16(), x.long(), x[0, 0] * 1, x[:0] * 1]
        xm.all_reduce("sum", mixed, 2.0, groups)
        yield (
            f"in place {name}",
            mixed,
            [2 * t for t in (total.T, total.bfloat16(), total.long(), total[0, 0], total[:0])],
        )
        yield f"pinned gather {name}", xm.all_gather(x, 1, groups), joined
        yield f"gather {name}", xm.all_gather(x, -1, **free), joined
        yield f"gather list {name}", xm.all_gather([x, x.int()], 1, **free), [joined, joined.int()]
        xm.all_gather(x, 1, output=(out := x.new_zeros(4, 8 * n)), **free)
        xm.all_gather([x, -x], 1, output=(outs := [x.new_zeros(4, 8 * n) for _ in "ab"]), **free)
        yield f"gather into {name}", [out, *outs], [joined, joined, -joined]
        mine = total.chunk(n, 1)[at] / 2
        yield f"scatter {name}", xm.reduce_scatter("sum", x, 0.5, 1, n, groups), mine
        yield f"scatter list {name}", xm.reduce_scatter("sum", [x, -x], 0.5, 1, n, groups), [mine, -mine]
        xm.reduce_scatter("sum", x, 0.5, 1, n, groups, output=(out := x.new_zeros(mine.shape)))
        xm.reduce_scatter("sum", [x, -x], 0.5, 1, n, groups, output=(outs := [x.new_zeros(mine.shape) for _ in "ab"]))
        yield f"scatter into {name}", [out, *outs], [mine, mine, -mine]
        yield f"all to all {name}", xm.all_to_all(x, 1, 0, n, groups), torch.cat([t.chunk(n, 1)[at] for t in parts])
    yield "permute", xm.collective_permute(x, [[0, 1], [1, 2]]), ALL[rank - 1] if rank in (1, 2) else ALL[0] * 0
    xm.collective_broadcast([copy := x.clone()], 3)
    yield "broadcast", copy, ALL[3]
    yield "larger than a socket's buffer", xm.all_reduce("sum", x.expand(20_000, 4, 8))[-1], ALL.sum(0)
    leaf, threads = x.clone().requires_grad_(), []
    leaf.register_hook(lambda grad: threads.append(threading.get_ident()) or xm.all_reduce("sum", grad))
    leaf.square().sum().backward()
    assert threads != [threading.get_ident()]
    yield "autograd's thread", leaf.grad, 2 * ALL.sum(0)
    (leaf := x.clone().requires_grad_()).cpu().square().sum().backward()
    yield "autograd through a read, which the emulator watches", leaf.grad, 2 * ALL[rank]
    yield (
        "mesh_reduce",
        torch.tensor(xm.mesh_reduce("", "a" * rank, lambda texts: list(map(len, texts)))),
        torch.arange(4),
    )


def through_torch_distributed(rank):
    dist.init_process_group("xla", init_method="xla://")
    x, total, joined = ALL[rank].to("xla"), ALL.sum(0), ALL.flatten(0, 1)
    halves = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    dist.all_reduce(out := x.clone(), dist.ReduceOp.MAX)
    yield "all_reduce", out, ALL.amax(0)
    for _ in range(1 + rank // 2):  # One group does not wait for the other.
        dist.all_reduce(out := x.clone(), group=halves[rank // 2])
    yield "all_reduce in a group", out, ALL.chunk(2)[rank // 2].sum(0)
    dist.broadcast(out := x.clone(), 2)
    yield "broadcast", out, ALL[2]
    dist.all_gather(outs := [torch.zeros_like(x) for _ in ALL], x)
    yield "all_gather", outs, list(ALL)
    dist.all_gather_into_tensor(out := x.new_zeros(16, 8), x)
    yield "all_gather_into_tensor", out, joined
    dist.reduce_scatter_tensor(out := x.new_zeros(1, 8), x)
    yield "reduce_scatter_tensor", out, total[rank : rank + 1]
    dist.all_to_all_single(out := torch.zeros_like(x), x)
    yield "all_to_all_single", out, ALL[:, rank]
    dist.reduce(out := x.clone(), 1)
    yield "reduce", out, total if rank == 1 else ALL[rank]
    dist.scatter(out := x.new_zeros(8), list(x) if rank == 3 else None, 3)
    yield "scatter", out, ALL[3, rank]
    torch_xla.sync()
    out = x.clone()
    dist.send(x, rank + 2) if rank < 2 else dist.recv(out, rank - 2)
    yield "send and recv", out, ALL[rank % 2]
    world = dist.group.WORLD
    yield "functional all_reduce", functional.all_reduce(x, "sum", world) + 0, total
    yield "functional all_gather", functional.all_gather_tensor(x, 0, world) + 0, joined
    yield "functional scatter", functional.reduce_scatter_tensor(x, "sum", 0, world) + 0, total[rank : rank + 1]
    yield "functional all_to_all", functional.all_to_all_single(x, None, None, world) + 0, ALL[:, rank]
    refused("functional group", lambda: functional.all_reduce(x, "sum", halves[rank // 2]))
    refused("send", lambda: xm.send(x, 1))
    refused("host tensor", lambda: xm.all_reduce("sum", [ALL]))


def refused(name, call):
    try:
        call()
    except (ValueError, NotImplementedError) as error:
        note("refused", name=name, error=str(error))


def core(rank, suite):
    found = list((through_torch_distributed if suite == "distributed" else through_xla_model)(rank))
    torch_xla.sync()
    wrong = {}
    for name, result, right in found:
        try:
            torch.testing.assert_close(result, right, rtol=0, atol=0, check_device=False)
        except AssertionError as error:
            wrong[name] = str(error)
    note(suite, checked=len(found), wrong=wrong)


if __name__ == "__main__":
    os.environ["MASTER_PORT"] = os.environ.get("JOB_PORT", "")
    for suite in sys.argv[1:]:
        torch_xla.launch(core, (suite,), start_method="fork")
