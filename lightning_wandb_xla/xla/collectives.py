"""Collectives of our own, for the few points that every rank is known to pass. None of them syncs."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor

from lightning_wandb_xla.util.xla import native


@contextlib.contextmanager
def own_order(device: torch.device | str) -> Iterator[None]:
    """Keep the block's collectives for a graph of their own.

    torch-xla makes each collective depend on the last, back to the end of a sync. If ours were links of the script's
    chain, the two graphs would run each other's collectives.
    """
    native()._set_all_reduce_token(str(device), None)
    try:
        yield
    finally:
        native()._set_all_reduce_token(str(device), None)


def all_gather_object(value: object) -> list[Any]:
    """Return each rank's value. torch-xla's own would sync, and so move the random seed on."""
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    longest = int(_all_gather(torch.tensor([len(data)], dtype=torch.int32, device="cpu")).max())
    padded = torch.nn.functional.pad(data, (0, 2 ** longest.bit_length() - len(data)))  # few sizes, so few compiles
    return [pickle.loads(row.numpy().tobytes()) for row in _all_gather(padded)]


def _all_gather(tensor: Tensor) -> Tensor:
    on_device = tensor[None].to("xla")
    with own_order(on_device.device):
        return xm.all_gather(on_device).cpu()
