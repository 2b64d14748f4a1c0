"""This process's sessions, which of them is current, and the thread that does their periodic work.

The current one is what ``wandb.run`` stands for, and gets the console. For each thread it is the one that the thread
last constructed or began a stage with, so that trials on threads each have their own.
"""

import threading
import time
import weakref
from typing import TYPE_CHECKING

from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.timeouts import timeouts

if TYPE_CHECKING:
    from lightning_wandb_xla.session.session import Session


class Registry:
    def __init__(self) -> None:
        #: Hold it to change which sessions are active or current.
        self.lock = threads.new_lock()
        #: Those that are in use and have not ended, the oldest first. It is replaced, since other threads read it.
        self.active: tuple[Session, ...] = ()
        #: All that something still refers to.
        self.known: weakref.WeakSet[Session] = weakref.WeakSet()
        #: The last choice of any thread, and that thread.
        self.latest: Session | None = None
        self._latest_thread = threading.current_thread()
        #: What each thread has chosen. None once that has ended.
        self._choices: weakref.WeakKeyDictionary[threading.Thread, Session | None] = weakref.WeakKeyDictionary()
        self._has_housekeeper = False

    def add(self, session: "Session") -> None:
        self.active += (session,)

    def remove(self, session: "Session") -> None:
        self.active = tuple(other for other in self.active if other is not session)
        self._choices.update({thread: None for thread, chosen in list(self._choices.items()) if chosen is session})
        if self.latest is session:
            self.latest = None

    def choose(self, session: "Session", for_process: bool) -> None:
        """Make it the calling thread's current session, and with ``for_process``, that of threads which have none."""
        self._choices[threading.current_thread()] = session
        if for_process:
            self.latest, self._latest_thread = session, threading.current_thread()

    def current(self) -> "Session | None":
        """Return the calling thread's session. One whose own run has ended does not get another living thread's."""
        thread = threading.current_thread()
        if thread in self._choices and self._latest_thread.is_alive():
            return self._choices[thread]
        return self._choices.get(thread) or self.latest

    def is_chosen(self, session: "Session") -> bool:
        return any(chosen is session and thread.is_alive() for thread, chosen in list(self._choices.items()))

    def is_same_for_all_threads(self) -> bool:
        return all(session is self.latest for session in list(self._choices.values()))

    # The housekeeper

    def start_housekeeper(self) -> None:
        """Start the thread if a session needs it. It ends when none does."""
        with self.lock:
            if not self._has_housekeeper and self._need_ticks():
                self._has_housekeeper = True
                threads.run_in_thread("do the periodic work", self._keep_house)

    def forget_housekeeper(self) -> None:
        """Note that a forked child has no such thread."""
        self._has_housekeeper = False

    def _need_ticks(self) -> list["Session"]:
        return [session for session in self.active if session.needs_ticks]

    def _keep_house(self) -> None:
        while True:
            time.sleep(timeouts.tick)
            with self.lock:
                due = self._need_ticks()
                if not due:
                    self._has_housekeeper = False
                    return
            while due:
                due.pop().tick()


registry = Registry()
