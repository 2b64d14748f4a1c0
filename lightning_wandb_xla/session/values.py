"""Turns what the script has logged into plain values, which are safe to send later, and queues them."""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_wandb_xla.client.rows import PLAIN, STEP_KEY, Row, Values
from lightning_wandb_xla.util import nested

if TYPE_CHECKING:
    from lightning_wandb_xla.session.session import Session


class Sink(Protocol):
    """Where a row goes. A ``RunClient`` is one."""

    def serialize(self, key: str, value: object, is_media: bool) -> Values:
        """Return the value as plain data, under one key or several. It is empty if the value cannot be logged."""

    def refuse(self, key: object, error: object) -> None:
        """Tell the user why a key is left out."""

    def add(self, row: Row) -> None:
        """Write the row. It is called on the sender's thread."""


class Recorder:
    """Queues one session's rows, and reads their tensors at once. On XLA, a subclass reads them later.

    Every rank makes each call. One that does not write has no ``sink``.
    """

    def __init__(self, session: "Session") -> None:
        self.session = session
        self._last_step: object = None

    def record(self, row: Row, sink: Sink | None, on_every_rank: bool = True) -> None:
        """Send a row with the values that it has now, and change its ``data`` to those.

        Without ``on_every_rank``, the caller may be the only rank that logs it.
        """
        row.own = None  # only the writer queues the row, and it must keep no tensor alive that other ranks do not
        row.data.setdefault("_timestamp", time.time())
        step = row.data.get(STEP_KEY, row.step)
        if isinstance(step, Tensor):  # to compare it would read it
            step = object()
        if sink and step != self._last_step:
            self._last_step = step
            self.session.sender.keep_pace()
        if not PLAIN.issuperset(map(type, row.data.values())):
            return self.record_tensors(row, sink, on_every_rank)
        self.send(row, sink)

    def record_tensors(self, row: Row, sink: Sink | None, on_every_rank: bool) -> None:
        """Go on with a row that has other than plain values."""
        if sink or row.on_read:
            make_all_plain(row, sink)
            self.send(row, sink)

    def send(self, row: Row, sink: Sink | None) -> None:
        """Go on with a row of plain values."""
        if row.on_read:
            row.on_read(row.data)
        if sink:
            self.after_rows(functools.partial(sink.add, row), rows=1, is_quick=True)

    def after_rows(self, work: Callable[[], None], rows: int = 0, is_quick: bool = False) -> None:
        """Do ``work`` on the sender's thread, after the rows that the caller has logged."""
        self.session.sender.put(work, rows, is_quick)

    def read_media(self, key: str, value: object, is_wanted: bool) -> object:
        """Return media with its tensors where wandb can read them at once, and in a type that it takes."""
        if any(map(_is_bfloat16, nested.leaves(value))):
            return nested.map_leaves(value, _for_numpy)
        return value

    def flush(self, of_every_rank: bool) -> None:
        """Give the sender each of the caller's rows that can be read without a sync, or with a deadline, all ranks'."""

    def has_pending(self) -> bool:
        """Whether the caller holds rows that it cannot read without the other ranks, if there are any."""
        return False

    def drain(self, has_failed: bool) -> None:
        """Read or drop all that the calling rank holds, as it leaves. It raises only an error of the device."""

    def held_rows(self) -> int:
        """Return how many rows this process's ranks have yet to read."""
        return 0


def _is_bfloat16(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.bfloat16


def _for_numpy(value: Any) -> Any:
    """wandb turns each tensor into an array of numpy's, which has no bfloat16."""
    return value.float() if _is_bfloat16(value) else value


def make_all_plain(row: Row, sink: Sink | None) -> None:
    for key in list(row.data):
        make_plain(row.data, key, sink)


def make_plain(data: Values, key: str, sink: Sink | None) -> None:
    """Replace one value by plain data, or else take it out. Without a ``sink``, only a number is kept."""

    def read(leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.is_meta:
            raise TypeError("it is a tensor on the meta device, which has a shape but no values")
        if leaf.numel() == 1:
            return leaf.item()
        # Every rank reads an XLA tensor, so that all run the same graphs.
        return _for_numpy(leaf.detach().cpu()) if sink is not None or leaf.is_xla else None  # type: ignore[attr-defined]

    if type(data[key]) in PLAIN:
        return
    try:
        value = nested.map_leaves(data[key], read)
    except (TypeError, RecursionError) as error:
        del data[key]
        if sink:
            sink.refuse(key, error)
        return
    if getattr(value, "shape", None) == () and hasattr(value, "item") and type(value.item()) in PLAIN:
        value = value.item()  # a numpy scalar
    plain = {}
    if type(value) in PLAIN:
        plain = {key: value}
    elif sink:
        is_media = not all(
            type(leaf) in PLAIN or isinstance(leaf, Tensor | np.ndarray) for leaf in nested.leaves(value)
        )
        plain = sink.serialize(key, value, is_media)
    if key not in plain:
        del data[key]
    data.update(plain)
