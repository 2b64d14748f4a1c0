"""Functions that would hang a TPU, and some that only look as if they would. A comment marks each line to blame."""

import sys

import common
import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from common import note


def total(size=1, op="sum"):
    return xm.all_reduce(op, torch.ones(size).to("xla"))


def reads_alone(rank):
    for _ in range(3):
        first = total()
        if rank == 2:
            first.tolist()  # reads_alone
        second = total()
        torch_xla.sync()
        del first, second


def reads_once_more(rank):
    total().item()
    second = total()
    if rank == 1:
        bool(second)  # reads_once_more
    total().item()


def reads_what_the_others_drop(rank):
    for _ in range(3):
        dropped = total()
        if rank == 3:
            print(dropped)  # reads_what_the_others_drop
        del dropped
        torch_xla.sync()
        total().item()


def reads_as_the_others_return(rank):
    result = total()
    if rank == 0:
        result.cpu()  # reads_as_the_others_return
        note("went on")


def keeps_what_the_others_drop(rank):
    kept = xm.all_reduce("sum", torch.ones(1).to("xla"))  # keeps_what_the_others_drop
    if rank != 1:
        del kept
    torch_xla.sync()
    total().item()


def other_shape(rank):
    xm.all_reduce("sum", torch.ones(1 + (rank == 2)).to("xla")).cpu()  # other_shape


def other_scale(rank):
    xm.all_reduce("sum", torch.ones(1).to("xla"), 1.0 + rank).item()  # other_scale


def one_more(rank):
    if rank == 0:
        xm.all_reduce("sum", torch.ones(1).to("xla")).item()  # one_more
    total().item()


def never_reads(rank):
    if rank == 0:
        held = xm.all_reduce("sum", torch.ones(1).to("xla"))  # never_reads
        torch_xla.sync()
        del held


def raises(rank):
    if rank == 3:
        raise ValueError("boom")
    total().item()


def syncs_first(rank):
    result = total()
    torch_xla.sync()
    if rank == 0:
        assert result.item() == 4
    assert total(2).tolist() == [4, 4]


def runs_ahead(rank):
    """A sync does not wait for its graph, even if that changes a tensor in place, unless the CPU reuses its buffer."""
    weight = torch.zeros(1).to("xla")
    if rank:
        common.wait_for("core 0 is ahead")
    for _ in range(3):
        weight += total()
        torch_xla.sync()
    common.tell("core 0 is ahead")
    assert weight.item() == 12


def reuses_buffers(rank):
    weight = torch.zeros(2).to("xla")
    old = torch._from_functional_tensor(weight)
    weight += total(2)
    torch_xla.sync()
    assert weight.tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="donated"):
        torch_xla._XLAC._xla_get_cpu_tensors([old])


def in_eager_mode(rank):
    torch_xla.experimental.eager_mode(True)
    assert [total().item() for _ in range(2)] == [4, 4]


def leaves_one_unused(rank):
    total(1 + rank)
    torch_xla.sync()


class Peeks(common.Regression):
    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 1:
            self.linear.weight.grad.norm().item()  # fit_with_a_peek


def fit_with_a_peek():
    common.trainer(False, "tpu").fit(Peeks())


class Uneven(common.Regression):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([(common.X, common.Y)] * (2 + (self.global_rank != 1)), batch_size=None)


def fit_with_a_batch_less():
    settings = {"limit_val_batches": 0, "use_distributed_sampler": False, "enable_checkpointing": True}
    common.trainer(False, "tpu", **settings).fit(Uneven())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        try:
            function = globals()[name]
            function() if name.startswith("fit") else torch_xla.launch(function, start_method="fork")
            note(name, error=None)
        except Exception as error:
            note(name, error=f"{type(error).__name__}: {error}")
