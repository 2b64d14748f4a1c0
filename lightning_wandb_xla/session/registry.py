"""This process's loggers, and which of them is current.

The current one is what ``wandb.run`` stands for, and gets the console. For each thread it is the one that the thread
last constructed or began a stage with, so that trials on threads each have their own.
"""

import threading
import weakref

from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.state import Phase


class Registry:
    """The loggers of this process. Hold ``lock`` to change it."""

    def __init__(self) -> None:
        #: Those that are in use, and neither finished nor set aside. Oldest first.
        self.active: list[Context] = []
        #: All that something still refers to.
        self.known: weakref.WeakSet[Context] = weakref.WeakSet()
        #: What each thread has chosen. None once that has finished.
        self._choices: weakref.WeakKeyDictionary[threading.Thread, Context | None] = weakref.WeakKeyDictionary()
        #: The last choice of any thread, and that thread.
        self._latest: tuple[Context, threading.Thread] | None = None
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        self.lock = threading.RLock()
        #: Those that were pickled to this process by its own launcher.
        self.received: weakref.WeakSet[Context] = weakref.WeakSet()
        #: How many stages each thread is in, by its id.
        self.stage_depths: dict[int, int] = {}

    def update(self, context: Context) -> None:
        """Follow a change of its state."""
        is_active = context.state.phase not in (Phase.FINISHED, Phase.SET_ASIDE)
        if is_active and context not in self.active:
            self.active.append(context)
        elif not is_active and context in self.active:
            self.active.remove(context)
        if context.state.phase is Phase.FINISHED:
            self._latest = None if self.latest() is context else self._latest
            self._choices.update({thread: None for thread, one in list(self._choices.items()) if one is context})

    def choose(self, context: Context, for_process: bool = True) -> None:
        self._choices[threading.current_thread()] = context
        if for_process:
            self._latest = context, threading.current_thread()

    def latest(self) -> Context | None:
        return None if self._latest is None else self._latest[0]

    def current(self) -> Context | None:
        """Return the calling thread's logger.

        One whose own run has ended does not get that of another living thread.
        """
        thread, latest = threading.current_thread(), self._latest
        if (own := self._choices.get(thread)) is not None:
            return own
        if latest is None or (thread in self._choices and latest[1].is_alive()):
            return None
        return latest[0]

    def is_same_for_all_threads(self) -> bool:
        return all(context is self.latest() for context in list(self._choices.values()))

    def is_in_stage(self) -> bool:
        return self.stage_depths.get(threading.get_ident(), 0) > 0


registry = Registry()
