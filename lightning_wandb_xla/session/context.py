"""All that one process holds for one logger's run. Every copy of the logger in the process shares it.

A thread that takes several of our locks takes them in this order:

1. ``Context.ending``: the run is being finished or set aside
2. ``Context.opening``: it is being created or attached to; inside that, ``opening._creating``
3. ``Registry.lock``: the process's list of loggers; inside that, ``patching``'s
4. ``Relay``'s; then ``Backlog._syncing``, ``Snapshot._computing`` and ``Backlog._sending``
5. A feature's own; then ``Ledger``'s
6. Those that wait for no other: ``Context._changing``, ``Sender``'s, ``Losses``' and ``SharedFolder.lock``

All are re-entrant, since a signal handler may run while its thread holds one.
"""

import threading
from collections.abc import Callable
from typing import Any, Protocol

from lightning_wandb_xla.features.base import FeatureList
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.job import failures, notes
from lightning_wandb_xla.job.construction import Construction
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.job.ledger import Ledger
from lightning_wandb_xla.job.sharing import Directory
from lightning_wandb_xla.metrics import watch
from lightning_wandb_xla.metrics.watch_list import WatchList
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import binding, cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run import stand_in
from lightning_wandb_xla.run.buffer import Buffer
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.plan import Plan
from lightning_wandb_xla.session import role, state
from lightning_wandb_xla.session.role import Caller, Role
from lightning_wandb_xla.session.state import Event, Phase, State
from lightning_wandb_xla.upstream import wandb_managed

#: The longest that one thread waits for another to open the run or to end it.
DEADLINE = 120.0


class Source(stand_in.Source, watch.Context, wandb_managed.Target, Protocol):
    """What the run, its stand-in and its watches call. ``source.RunSource`` is one."""

    def is_current(self) -> bool: ...


class Context:
    """The state and the live parts of one logger's run.

    ``on_change`` is called after each event, and when a core joins.
    """

    def __init__(
        self,
        key: str,
        path: str,
        plan: Plan,
        make_source: Callable[["Context"], Source],
        on_change: Callable[["Context"], None],
    ) -> None:
        self.key, self.plan, self.on_change = key, plan, on_change
        self.state = State()
        #: The calls that wait for the run to be created.
        self.buffer = Buffer()
        self.source = make_source(self)
        self.watches = WatchList(self.source)
        self._parents_channels: list[Channel] = []
        self._begin_in_process(path, None)

    def _begin_in_process(self, path: str, inherited_run: Any) -> None:
        self.folder, self.once = SharedFolder(path), Once()
        self.directory = Directory(self.folder, run=inherited_run)
        self.ledger = Ledger(self.folder, self.once)
        self.stand_in = stand_in.StandIn(self.source)
        #: None if the logger was constructed in another process.
        self.construction: Construction | None = None
        #: What a strategy has said of this process. A PJRT thread knows by itself.
        self.strategy_core: Core | None = None
        #: The ordinals of this process that the shared folder shows as running.
        self.joined: set[int] = set()
        #: A token for each stage or write in progress. It needs no lock, which SIGTERM could find held.
        self.uses: set[object] = set()
        self.ending, self.opening, self._changing = threading.RLock(), threading.RLock(), threading.RLock()
        self.renew_channel()

    def renew_channel(self) -> None:
        self.channel = Channel(self)
        self.features = FeatureList(self.channel)

    def after_fork(self) -> None:
        self._parents_channels.append(self.channel)  # never collected: its sockets are the parent's too
        self.features.each(lambda feature: feature.on_fork())
        directory, connection = self.directory, self.connection
        self._begin_in_process(str(self.folder.path), connection and connection.run)
        if connection is None:
            self.directory.inherit(directory)
        self.apply(Event.FORKED, quietly=True)

    # Changes

    def apply(self, event: Event, quietly: bool = False, **news: Any) -> None:
        """Move the state on. ``quietly`` leaves the process as it is, as for a logger that is only unpickled."""
        with self._changing:
            self.state = state.after(self.state, event, **news)
        if not quietly:
            if event in (Event.CLAIMED, Event.ADOPTED, Event.SPLIT_OFF):
                self.folder.create(remove_at_exit=True)
            self.on_change(self)

    def mark_used(self) -> None:
        if not self.state.is_used:
            self.apply(Event.USED, quietly=True)

    def set_plan(self, plan: Plan) -> None:
        self.plan = plan
        self.features.turn_on(plan.options)

    def learn_handle(self) -> Handle | None:
        """As ``handle``, without waiting. If another process has opened the run, the state says so from now on."""
        if self.state.handle is None and (found := self.handle(wait=False)):
            self.apply(Event.LEARNED, quietly=True, handle=found)
        return self.state.handle

    def enter(self) -> Role:
        """Return the role of a caller that is about to use the run. If a core's process dies from now on, it fails."""
        caller = self._caller()
        if caller.is_core and caller.ordinal not in self.joined and not self.state.is_exiting:
            assert caller.ordinal is not None
            self.joined.add(caller.ordinal)
            binding.bind()
            failures.arrive(self.folder, caller.ordinal)
            if (core := self.core()) is not None and core.has_other_hosts:
                self.folder.post(notes.OTHER_HOSTS)
            self.on_change(self)
        return role.role_of(caller)

    def depart(self, *ordinals: int) -> None:
        for ordinal in ordinals:
            self.joined.discard(ordinal)
            failures.depart(self.folder, ordinal)

    # Questions. None of them changes anything.

    @property
    def connection(self) -> Connection | None:
        """The job's run, if this process has it open."""
        is_open = self.state.phase is Phase.OPEN and not self.channel.is_companion
        return self.channel.connection if is_open else None

    def core(self) -> Core | None:
        return cores.thread_core() or self.strategy_core or cores.process_core()

    def is_current(self) -> bool:
        return self.source.is_current()

    def role(self) -> Role:
        return role.role_of(self._caller())

    def _caller(self) -> Caller:
        known = role.Known(
            self.strategy_core, self.construction is not None, self.connection is not None, bool(self.joined)
        )
        return role.caller_of(self.state, known, role.Surroundings(self.folder))

    def handle(self, wait: bool) -> Handle | None:
        """Return the run's identity, if it has one.

        With ``wait``, wait for a run that the writer is creating just now.
        """
        if self.state.handle is not None or self.state.is_over:
            return self.state.handle
        return self.directory.handle(wait)

    def details(self) -> Details | None:
        connection = self.connection
        return Details.of(connection.run) if connection and connection.run else self.directory.details()

    def planned_arguments(self) -> dict[str, Any]:
        """What the run is to be created with."""
        return {**self.plan.init, "config": {**self.plan.init.get("config", {}), **self.buffer.config}}
