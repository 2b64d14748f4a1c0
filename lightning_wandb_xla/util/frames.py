"""Call stacks, and the line in one that a user can act on. It knows how Lightning calls its hooks."""

import contextlib
import itertools
import linecache
import operator
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

UNKNOWN = "an unknown line"
#: Finds the file and the line of each place that a message names.
PLACE = re.compile(r"([\w./-]+\.py):(\d+)")
_OURS = (str(Path(__file__).parents[1]) + os.sep, contextlib.__file__)
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen", "<eval_with_key")
_TORCH = ("torch/", "torch_xla/")
#: The starts of the libraries that run a model, as opposed to those that may hold one.
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "typing_extensions")
#: A hook's decorators come from these.
_DECORATORS = ("torch/", "lightning_utilities/")
_HOOK_CALLER = re.compile(r"_call_(callback|lightning|strategy)\w*(_hooks?|_checkpoint)$")
_STAGE = "_call_and_handle_interrupt"


class Frame(NamedTuple):
    file: str
    line: int
    #: With its class, where Python knows that.
    function: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]

    @property
    def is_ours(self) -> bool:
        return self.file.startswith(_OURS)

    @property
    def in_library(self) -> str | None:
        """The file's path within the installed packages, if it is there."""
        _, separator, path = self.file.rpartition("-packages/")
        return path if separator else None

    @property
    def is_torch(self) -> bool:
        return (self.in_library or "").startswith(_TORCH)

    @property
    def is_users(self) -> bool:
        return not (self.is_ours or self.in_library or self.file.startswith(_PYTHON))


#: The innermost frame comes first.
Stack = tuple[Frame, ...]


def is_path_or_line(value: object) -> bool:
    """Whether it is ``PATH`` or ``PATH:LINE``, as a place is given whose findings are to be ignored."""
    return isinstance(value, str) and bool(re.fullmatch(r"[^:]+(:\d+)?", value))


def outwards() -> Iterator[FrameType]:
    """Yield the caller's frame and those that have called it."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def innermost_of(thread: int) -> FrameType | None:
    """Return another thread's innermost frame.

    No other thread runs while we hold all their frames, which would keep its tensors alive and so change its graph.
    """
    return next(map(operator.methodcaller("get", thread), iter(sys._current_frames, None)))


def stack_of(frame: FrameType | None) -> Stack:
    return stack_of_lines(traceback.walk_stack(frame)) if frame else ()


def here() -> Stack:
    return stack_of(sys._getframe(1))


def stack_of_lines(lines: Iterable[tuple[FrameType, int | None]]) -> Stack:
    return tuple(
        Frame(frame.f_code.co_filename, line or 0, getattr(frame.f_code, "co_qualname", frame.f_code.co_name))
        for frame, line in lines
    )


def own_place(stack: Stack) -> str | None:
    """Return the user's innermost line, or else that of an installed model, or else the Lightning hook.

    The line of ``trainer.fit`` would say nothing.
    """
    frames = _within_stage(stack)
    for frame in frames:
        if frame.is_users:
            return str(frame)
    for frame in frames:
        if frame.in_library and not frame.in_library.startswith(_FRAMEWORKS):
            return f"{frame.in_library}:{frame.line}"
    for index, frame in enumerate(frames):
        if _HOOK_CALLER.match(frame.name):
            inner = [one for one in frames[:index] if one.in_library and not one.in_library.startswith(_DECORATORS)]
            if inner:
                return f"the hook {inner[-1].function} ({inner[-1]})"
    return None


def has_users_line(stack: Stack) -> bool:
    return any(frame.is_users for frame in _within_stage(stack))


def place(stack: Stack) -> str:
    """Return ``own_place``, or failing that a library's line. It is never one of ours.

    >>> place((Frame("/x/site-packages/torch/cuda.py", 3, "wait"), Frame("/me/train.py", 8, "main")))
    'train.py:8'
    """
    return own_place(stack) or _library_line(stack) or UNKNOWN


def place_here() -> str:
    return place(here())


def place_with_library(stack: Stack) -> str:
    """Return ``place``, and the library's line too if the call was made inside one.

    >>> place_with_library((Frame("/x/site-packages/torch/cuda.py", 3, "wait"), Frame("/me/train.py", 8, "main")))
    'train.py:8 (in torch/cuda.py:3)'
    """
    own, library = own_place(stack), _library_line(stack)
    if own and library and own != library:
        return f"{own} (in {library})"
    return own or library or UNKNOWN


def _within_stage(stack: Stack) -> list[Frame]:
    inside = itertools.takewhile(lambda frame: frame.name != _STAGE, stack)
    return [frame for frame in inside if not frame.is_ours]


def _library_line(stack: Stack) -> str | None:
    """Return the innermost one below the user's code. torch's own say least, so any other library's comes first."""
    below = itertools.takewhile(lambda frame: not frame.is_users, _within_stage(stack))
    frames = [frame for frame in below if frame.in_library not in (None, "torch/overrides.py")]
    if not frames:
        return None
    best = min(frames, key=lambda frame: frame.is_torch)
    return f"{best.in_library}:{best.line}"
