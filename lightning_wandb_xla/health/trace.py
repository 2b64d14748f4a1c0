"""Records one thread's calls of torch on XLA tensors, with their stacks.

Guaranteed: each call is passed on as it came, and no tensor is kept, read or computed. So no graph changes.
"""

import os
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_wandb_xla import notices
from lightning_wandb_xla.upstream import places, xla, xla_counters
from lightning_wandb_xla.upstream import torch as upstream_torch
from lightning_wandb_xla.upstream.places import Stack

#: It bounds the memory and the time of a step that never ends.
MOST_CALLS = 200_000
_MOST_ITEMS = 16
#: These return a tensor's values, but no tensor.
_READS = re.compile(r"item|tolist|is_nonzero|equal|allclose|__(bool|float|int|index|repr|format|contains|array)__")
_COPIES = ("cpu", "to", "copy_", "tensor", "as_tensor", "type", "type_as")
#: XLA takes the numbers that these are given as data, so that a new number is no new graph.
_ARITHMETIC = re.compile(
    r"_*(foreach_)?[ri]?(add|sub|mul|div|truediv|floordiv|mod|pow|addcmul|addcdiv|lerp|remainder|eq|ne|lt|le|gt|ge"
    r"|clamp\w*|clip|where|fill|masked_fill|(new_)?full(_like)?|(new_|as_|scalar_)?tensor)_*"
)


class Call(NamedTuple):
    stack: Stack
    name: str
    #: Each tensor's type and shape.
    tensors: tuple[str, ...] = ()
    #: The other arguments, as far as a graph depends on them.
    arguments: str = ""
    #: Whether it makes an XLA tensor from none.
    is_input: bool = False
    is_read: bool = False
    #: XLA's counters that moved meanwhile. A sibling thread may have moved them.
    counted: tuple[str, ...] = ()


class Trace(TorchFunctionMode):
    """Records between ``start`` and ``stop``, in the thread that calls those."""

    def __init__(self) -> None:
        super().__init__()
        self._is_on = False
        self._counters: tuple[str, ...] = ()
        self._calls: list[Call] = []
        self._stacks: dict[Stack, Stack] = {}
        self._first_batch: int | None = None

    def start(self, counters: Iterable[str]) -> None:
        self._counters, self._is_on = tuple(counters), True
        upstream_torch.change_modes(lambda modes: modes if self in modes else [self, *modes])

    def note_batch(self) -> None:
        if self._first_batch is None and self._is_on:
            self._first_batch = len(self._calls)

    def stop(self) -> list[Call]:
        """Return the calls since ``start``, with those first that the data meets first.

        A trace runs from one optimizer's step to the next, and so begins with what is left to do for the last batch.
        """
        if self._is_on:
            self._is_on = False
            _leave_this_thread(self)
        calls, first = self._calls, self._first_batch
        self._calls, self._stacks, self._first_batch = [], {}, None
        if first is None:
            return sorted(calls, key=lambda call: not call.is_input)
        return calls[first:] + calls[:first]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not self._is_on or len(self._calls) >= MOST_CALLS:
            return function(*args, **(kwargs or {}))
        before = self._counts()
        result = function(*args, **(kwargs or {}))
        try:
            counted = [name for name, old, new in zip(self._counters, before, self._counts(), strict=True) if new > old]
            self._note(getattr(function, "__name__", "a call"), [*args, *(kwargs or {}).values()], result, counted)
        except Exception:  # such as of a tensor that has no shape
            notices.log.debug("Could not trace a call", exc_info=True)
        return result

    def _counts(self) -> list[int]:
        return [xla_counters.count(name) for name in self._counters]

    def _note(self, name: str, given: list[Any], result: Any, counted: list[str]) -> None:
        if name in ("__get__", "__set__"):
            return
        tensors = _tensors_in(given)
        takes_xla, gives_xla = (any(map(xla.holds, found)) for found in (tensors, _tensors_in([result])))
        if not takes_xla and not gives_xla:
            return
        stack = places.stack_of(sys._getframe(2))
        if next((frame.is_ours for frame in stack if not frame.is_torch), False):
            return
        is_read = takes_xla and (bool(_READS.fullmatch(name)) or _is_copy_to_host(name, result))
        if name == "__setitem__":
            given = given[:2]
        arguments = [] if _ARITHMETIC.fullmatch(name) else [one for one in given if not isinstance(one, Tensor)]
        shapes, text = tuple(map(describe, tensors)), ", ".join(map(_as_text, arguments))
        stack = self._stacks.setdefault(stack, stack)
        self._calls.append(Call(stack, name, shapes, text, not takes_xla, is_read, tuple(counted)))


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _is_copy_to_host(name: str, result: Any) -> bool:
    return name in _COPIES and isinstance(result, Tensor) and result.is_cpu


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in items if isinstance(item, Tensor)]


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value[:_MOST_ITEMS]))}]"
    if isinstance(value, slice):
        parts = [value.start, value.stop, *([] if value.step is None else [value.step])]
        return ":".join("" if part is None else _as_text(part) for part in parts)
    is_plain = isinstance(value, int | float | str | torch.dtype | None)
    return repr(value) if is_plain else type(value).__name__


def _leave_this_thread(trace: Trace | None = None) -> None:
    """Take one trace, or all, out of the calling thread's modes."""

    def stays(mode: Any) -> bool:
        return not isinstance(mode, Trace) if trace is None else mode is not trace

    upstream_torch.change_modes(lambda modes: list(filter(stays, modes)))


os.register_at_fork(after_in_child=_leave_this_thread)
