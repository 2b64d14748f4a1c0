"""The one tap on what this process prints. It is there only while someone listens.

wandb's own capture cannot tell one core's output from another's, and drops a write that overlaps another thread's.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator

from lightning_wandb_xla.util import patch
from lightning_wandb_xla.util.threads import in_forked_child

#: Gets "stdout" or "stderr", and the text, in the thread that prints.
Listener = Callable[[str, str], None]

_listeners: list[Listener] = []
_taps: dict[int, patch.Override] = {}
#: The threads that are in a tap. A stream may pass its text on to another one that we tap.
_writing: set[int] = set()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Give ``listener`` what this process prints within the block. A forked child's output is not included."""
    _listeners.append(listener)
    _follow_streams()
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # in a forked child
            _listeners.remove(listener)
        _follow_streams()


def _follow_streams() -> None:
    """Tap the current streams, or none if no one listens. Rich's progress bar swaps in its own."""
    with patch.lock:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if _listeners and id(stream) not in _taps:
                with contextlib.suppress(AttributeError, TypeError):  # there is no stream, or it cannot be changed
                    _taps[id(stream)] = patch.Override(stream, "write", functools.partial(_write, name, stream.write))
        while _taps and not _listeners:
            _taps.popitem()[1].undo()


def _write(name: str, original: Callable[[str], int], text: str) -> int:
    if threading.get_ident() in _writing:
        return original(text)
    _writing.add(threading.get_ident())
    try:
        written = original(text)
        _follow_streams()
        for listener in list(_listeners):
            with contextlib.suppress(Exception):  # the user's print must not fail for our sake
                listener(name, text)
        return written
    finally:
        _writing.discard(threading.get_ident())


in_forked_child(_listeners.clear)
