"""Records one thread's calls of torch on XLA tensors, with their stacks.

Guaranteed: each call is passed on as it came, and no tensor is kept, read or computed. So no graph changes.
"""

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_wandb_xla.health.replicas import describe
from lightning_wandb_xla.util import frames, nested, threads
from lightning_wandb_xla.util.frames import Stack
from lightning_wandb_xla.util.log import log
from lightning_wandb_xla.xla import api, counters

#: It bounds the memory and the time of a step that never ends.
MOST_CALLS = 200_000
_MOST_ITEMS = 16
#: These return a tensor's values, but no tensor.
_READS = r"item|tolist|is_nonzero|equal|allclose|__(bool|float|int|index|repr|format|contains|array)__"
_COPIES = ("cpu", "to", "copy_", "tensor", "as_tensor", "type", "type_as")
#: XLA takes the numbers that these are given as data, so that a new number is no new graph.
_ARITHMETIC = (
    r"_*(foreach_)?[ri]?(add|sub|mul|div|truediv|floordiv|mod|pow|addcmul|addcdiv|lerp|remainder|eq|ne|lt|le|gt|ge"
    r"|clamp\w*|clip|where|fill|masked_fill|(new_)?full(_like)?|(new_|as_|scalar_)?tensor)_*"
)


class Call(NamedTuple):
    stack: Stack
    name: str
    #: Each tensor's type and shape.
    tensors: list[str]
    #: The other arguments, as far as a graph depends on them.
    arguments: str
    #: Whether it makes an XLA tensor from none.
    is_input: bool
    is_read: bool
    #: XLA's counters that moved meanwhile. A sibling thread may have moved them.
    counted: list[str]


class Trace(TorchFunctionMode):
    """Records from its construction until ``stop``, in that thread. It follows these ``counters`` of XLA's."""

    def __init__(self, counters: list[str]) -> None:
        self._counters = counters
        #: The process in which it records. It is 0 once it has stopped.
        self.pid = os.getpid()
        self._calls: list[Call] = []
        self._stacks: dict[Stack, Stack] = {}
        self._first_batch: int | None = None
        _change_modes(self)

    def note_batch(self) -> None:
        if self._first_batch is None:
            self._first_batch = len(self._calls)

    def stop(self) -> dict[tuple[Stack, str], list[Call]]:
        """Return the calls by their stack and name, with those first that the data meets first.

        A trace runs from one optimizer's step to the next, and so begins with what is left to do for the last batch.
        """
        self.pid = 0
        _change_modes()
        if self._first_batch is None:
            self._calls.sort(key=lambda call: not call.is_input)
        first = self._first_batch or 0
        by_site: dict[tuple[Stack, str], list[Call]] = {}
        for call in self._calls[first:] + self._calls[:first]:
            by_site.setdefault(call[:2], []).append(call)
        return by_site

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.pid or len(self._calls) >= MOST_CALLS:
            return function(*args, **kwargs)
        before = {name: counters.count(name) for name in self._counters}
        result = function(*args, **kwargs)
        try:
            counted = [name for name in before if counters.count(name) > before[name]]
            self._note(getattr(function, "__name__", "a call"), [*args, *kwargs.values()], result, counted)
        except Exception:  # such as of a tensor that has no shape
            log.debug("Could not trace a call", exc_info=True)
        return result

    def _note(self, name: str, given: list[object], result: object, counted: list[str]) -> None:
        tensors = _tensors_in(given)
        takes_xla = any(map(api.is_on_xla, tensors))
        if name in ("__get__", "__set__") or not (takes_xla or any(map(api.is_on_xla, _tensors_in(result)))):
            return
        stack = frames.stack_of(sys._getframe(2))
        if next(frame.is_ours for frame in stack if not frame.is_torch):
            return
        is_copy_to_host = name in _COPIES and getattr(result, "is_cpu", False)
        is_read = takes_xla and bool(is_copy_to_host or re.fullmatch(_READS, name))
        if name == "__setitem__":
            given = given[:2]
        if re.fullmatch(_ARITHMETIC, name):
            given = []
        arguments = ", ".join(_as_text(one) for one in given if not isinstance(one, Tensor))
        stack = self._stacks.setdefault(stack, stack)
        self._calls.append(Call(stack, name, list(map(describe, tensors)), arguments, not takes_xla, is_read, counted))


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in nested.leaves(value) if isinstance(leaf, Tensor)]


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_text, value[:_MOST_ITEMS]))}]"
    if isinstance(value, slice):
        return ":".join(map(_as_text, (value.start, value.stop, value.step))).replace("None", "").removesuffix(":")
    is_plain = isinstance(value, int | float | str | torch.dtype | None)
    return repr(value) if is_plain else type(value).__name__


def _change_modes(*new: Trace) -> None:
    """Put a new trace outside the calling thread's other ``TorchFunctionMode`` objects, and drop those that are over.

    A ``with`` block would not do, since it must end inside the script's own. torch needs its default device outermost.
    """
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for mode in sorted([*new, *modes[::-1]], key=lambda mode: type(mode).__name__ != "DeviceContext"):
        if not isinstance(mode, Trace) or mode.pid == os.getpid():
            torch.overrides._push_mode(mode)


threads.in_forked_child(_change_modes)
