"""When does the run end, and with which state?

One process ends it, and the others only hand over their rows:

- Where a launcher starts workers (XLA, spawn, fork), that launcher. On a pod it is the one on the writer's host.
- Where each rank runs the script (ddp, torchrun, SLURM), or constructs its own logger, the writer's process.

It does so on the first of these:

- ``finish()``, ``wandb.finish()``, ``wandb.teardown()`` or the end of a ``with`` block. On a core that still holds rows
  which it may not compute alone, this waits for the process's exit.
- A SIGTERM that would kill the process.
- The process's exit. A run that the user started is then left to wandb.

``exit_code`` gives the state.

::

    NOT_CREATED --> OPEN --> ENDING --> FINISHED
         ^                     |
         +----- SET_ASIDE <----+

A run is set aside once more than ten later loggers have taken its place, or the script calls ``wandb.init`` for one of
its own. It is finished on W&B, and opened again by the next write.
"""

import enum
from typing import Any, NamedTuple

from lightning_wandb_xla.job.handle import Handle
from lightning_wandb_xla.job.signals import TERMINATED


class Phase(enum.Enum):
    NOT_CREATED, OPEN, ENDING, SET_ASIDE, FINISHED = range(5)


class Ender(enum.Enum):
    """Who ends the run."""

    THIS_PROCESS, ANOTHER_PROCESS, USER = range(3)


class Writer(enum.Enum):
    """Who writes what this process logs while it is no core."""

    THIS_PROCESS, ANOTHER_PROCESS, UNKNOWN = range(3)


class State(NamedTuple):
    phase: Phase = Phase.NOT_CREATED
    ender: Ender = Ender.ANOTHER_PROCESS
    writer: Writer = Writer.THIS_PROCESS
    handle: Handle | None = None
    #: The run existed before any worker did, so every core has its handle without being told.
    predates_workers: bool = False
    is_opening: bool = False
    #: Whether the stock logger would have created its run by now.
    is_used: bool = False
    #: A later logger has taken over, and this one has not been used since. How the script ends is not its concern.
    is_superseded: bool = False
    #: What ``finish`` was given, by a core that could not end the run yet.
    postponed_exit_code: int | None = None
    is_exiting: bool = False
    #: What a test's replacement for ``wandb.init`` gave in place of a run.
    mock: Any = None

    @property
    def is_created(self) -> bool:
        return self.phase is not Phase.NOT_CREATED

    @property
    def is_closed(self) -> bool:
        """Whether the run has been finished on W&B, for good or for now."""
        return self.is_over or self.phase is Phase.SET_ASIDE

    @property
    def is_over(self) -> bool:
        return self.phase is Phase.FINISHED or self.phase is Phase.ENDING

    @property
    def ends_here(self) -> bool:
        return self.ender is not Ender.ANOTHER_PROCESS


class Event(enum.Enum):
    OPENING_BEGAN = "a thread is about to create the run, or to attach to it"
    OPENING_ENDED = "it has succeeded or failed"
    OPENED = "this process has created the run, or attached to it"
    ADOPTED = "this process has taken the user's own run"
    LEARNED = "another process has opened the run"
    OPENED_BEFORE_LAUNCH = "the constructor has opened the run, in a process that is no core"
    END_BEGAN = "the process that ends the run has begun to"
    END_WITHDRAWN = "it was about to set the run aside, but a write came first"
    ENDED = "it has finished the run for good"
    SET_ASIDE = "it has finished the run for now"
    REOPENED = "a run that was set aside is needed again"
    GAVE_UP = "the run has ended in another process, or could not be created"
    CLAIMED = "this process is to end the run"
    HANDED_OVER = "another process is to end the run"
    FORKED = "this process is a new fork"
    SPLIT_OFF = "this process seemed to be part of a job, but is a job of its own"
    WRITES = "no other process will write"
    MAY_HAVE_PEERS = "another launcher may be about to create the run"
    OTHER_WRITES = "another process writes"
    USED = "the script has used the logger"
    SUPERSEDED = "a later logger has taken over"
    USED_AGAIN = "a stage or a write has begun since"
    FINISH_POSTPONED = "finish() has to wait for the process's exit"
    EXIT_BEGAN = "this process is exiting, and no core may join any more"


_NEW, _OPEN, _ENDING, _ASIDE, _FINISHED = list(Phase)
_ANY = {phase: phase for phase in Phase}

#: For each event: the phase that each possible phase leads to, and what else changes.
TABLE: dict[Event, tuple[dict[Phase, Phase], dict[str, Any]]] = {
    Event.OPENING_BEGAN: (_ANY, {"is_opening": True}),
    Event.OPENING_ENDED: (_ANY, {"is_opening": False}),
    Event.OPENED: ({_NEW: _OPEN, _OPEN: _OPEN}, {}),  # already open if we attach
    Event.ADOPTED: ({_NEW: _OPEN}, {"ender": Ender.USER}),
    Event.LEARNED: ({**_ANY, _NEW: _OPEN}, {}),  # a rank may hear of a run that it has already left
    Event.OPENED_BEFORE_LAUNCH: (_ANY, {"predates_workers": True}),
    Event.END_BEGAN: ({_NEW: _ENDING, _OPEN: _ENDING, _ASIDE: _ENDING}, {}),
    Event.END_WITHDRAWN: ({_ENDING: _OPEN}, {}),
    Event.ENDED: ({_ENDING: _FINISHED}, {}),
    Event.SET_ASIDE: ({_ENDING: _ASIDE}, {}),
    Event.REOPENED: ({_ASIDE: _NEW}, {"handle": None, "predates_workers": False}),
    Event.GAVE_UP: ({**dict.fromkeys(Phase, _FINISHED), _ENDING: _ENDING}, {}),
    Event.CLAIMED: (_ANY, {"ender": Ender.THIS_PROCESS}),
    Event.HANDED_OVER: (_ANY, {"ender": Ender.ANOTHER_PROCESS}),
    # The thread that was ending the run is not in the child, and only the parent may open it again.
    Event.FORKED: (
        {**_ANY, _ENDING: _FINISHED, _ASIDE: _FINISHED},
        {"ender": Ender.ANOTHER_PROCESS, "writer": Writer.THIS_PROCESS}
        | {"is_opening": False, "is_exiting": False, "postponed_exit_code": None},
    ),
    Event.SPLIT_OFF: ({**_ANY, _OPEN: _NEW}, {"ender": Ender.THIS_PROCESS, "handle": None}),
    Event.WRITES: (_ANY, {"writer": Writer.THIS_PROCESS}),
    Event.MAY_HAVE_PEERS: (_ANY, {"writer": Writer.UNKNOWN}),
    Event.OTHER_WRITES: (_ANY, {"writer": Writer.ANOTHER_PROCESS}),
    Event.USED: (_ANY, {"is_used": True}),
    Event.SUPERSEDED: (_ANY, {"is_superseded": True}),
    Event.USED_AGAIN: (_ANY, {"is_superseded": False}),
    Event.FINISH_POSTPONED: (_ANY, {}),
    Event.EXIT_BEGAN: (_ANY, {"is_exiting": True}),
}


def after(state: State, event: Event, **news: Any) -> State:
    """Return the next state. ``news`` are the fields whose values come with the event, such as ``handle``."""
    phases, changes = TABLE[event]
    if state.phase not in phases or (event is Event.END_BEGAN and not state.ends_here):
        raise AssertionError(f"A bug in lightning_wandb_xla: {event.name} cannot follow {state}.")
    return state._replace(**{"phase": phases[state.phase], **news, **changes})


def exit_code(asked: int | None, has_failed: bool, is_cut_short: bool = False) -> int:
    """Return the run's exit code: the one that was asked for, or else 1 after a failure and 143 after preemption.

    ``asked`` is from ``finish(exit_code)``, or 143 after SIGTERM, or the script's own exit code if that is not 0.
    ``has_failed``: in the last stage, a core or the launcher raised or was killed, even if the script caught that.
    ``is_cut_short``: that was only because of preemption.
    """
    if asked is not None:
        return asked
    return TERMINATED if is_cut_short and not has_failed else int(has_failed)
