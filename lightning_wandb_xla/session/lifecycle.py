"""Opens one run in this process, and closes it again.

One process ends a run, and the others only hand over their rows:

- Where a main process starts workers (XLA, spawn, fork), that process. On a pod it is the one on the writer's host.
- Where each rank runs the script (ddp, torchrun, SLURM), or constructs its own logger, the writer's process.

Guaranteed: a process opens the run at most once, under the lock, and a run that has been closed is never opened again.
"""

import enum
import functools
from collections.abc import Callable

from lightning_wandb_xla.client import annotate, finish, opening
from lightning_wandb_xla.client import run as wandb_run
from lightning_wandb_xla.client.arguments import InitArguments
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.client.sender import Sender
from lightning_wandb_xla.job.discovery import RunDiscovery
from lightning_wandb_xla.job.run_info import RunInfo, RunMetadata
from lightning_wandb_xla.util import threads


class Phase(enum.IntEnum):
    """It never goes back."""

    NEW, OPEN, CLOSING, CLOSED = range(4)


class Owner(enum.Enum):
    """Who ends the run."""

    THIS_PROCESS, OTHER_PROCESS, USER = range(3)


class Lifecycle:
    """The only code that assigns ``phase``, ``owner`` and ``client``. Hold ``lock`` to open the run or to close it."""

    def __init__(self, discovery: RunDiscovery, sender: Sender) -> None:
        self.phase, self.owner = Phase.NEW, Owner.OTHER_PROCESS
        self.client: RunClient | None = None
        self.init: InitArguments = {}
        #: Where the writer is to create the run: the main process's service, which outlives the writer.
        self.service: str | None = None
        #: Gives what a user's test has put in the place of a run.
        self.mock: Callable[[], Run] | None = None
        self.lock = threads.new_lock()
        self._discovery, self._sender = discovery, sender
        self._info: RunInfo | None = None
        self._read_metadata: Callable[[], RunMetadata | None] = discovery.metadata
        self._is_opening = False

    @property
    def is_over(self) -> bool:
        return self.phase >= Phase.CLOSING

    @property
    def ends_here(self) -> bool:
        return self.owner is not Owner.OTHER_PROCESS

    @property
    def info(self) -> RunInfo | None:
        """What names the run, once any process of this host has heard of it."""
        if self._info is None and not self.is_over:
            self._info = self._discovery.info()
        return self._info

    def metadata(self) -> RunMetadata | None:
        client = self.client
        if client and client.run is not None:
            return wandb_run.metadata(client.run)
        return self._read_metadata()

    # Before the run is open here

    def plan(self, init: InitArguments, service: str | None = None) -> None:
        """Say how the run is to be created. An argument that is None is left out."""
        self.init = {name: value for name, value in init.items() if value is not None}
        self.service = service or self.service

    def set_owner(self, owner: Owner) -> None:
        self.owner = owner

    def learn(self, info: RunInfo | None, metadata: RunMetadata | None) -> None:
        """Take what another process has told of the run. What is None is looked for in the shared folder."""
        self._info = info
        self._read_metadata = (lambda: metadata) if metadata else self._discovery.metadata

    def inherit(self, parents: "Lifecycle") -> None:
        """Go on in a forked child. It reads the parent's run as it was, and only if it is asked."""
        self.plan(parents.init, parents.service)
        if parents._info is not None:
            self._info, self._read_metadata = parents._info, functools.cache(parents.metadata)
        if parents.is_over:
            self.give_up(parents.mock)

    def give_up(self, mock: Callable[[], Run] | None = None) -> None:
        """Close without ending anything: the run has ended in another process, could not be created, or is a mock."""
        self.phase, self.mock = Phase.CLOSED, mock or self.mock

    # Opening

    def open(self, axis: bool, adopt: Run | None, prepare: Callable[[RunClient], None], can_strand: bool) -> bool:
        """Attach to the run, or else adopt the script's own or create one. Return whether it is new to the job.

        ``prepare`` gets the client before any other thread can. With ``can_strand``, other ranks would wait for this
        one if it raised, so a run that cannot be reached only costs a warning.
        """
        if self.phase is not Phase.NEW or self._is_opening:  # a signal handler of the script's may log
            return False
        self._is_opening = True
        try:
            known = self.info
            client = self._attach(known, can_strand) if known else self._create(axis, adopt)
            if client is None:
                return False
            prepare(client)
            self._info, self.client, self.phase = client.info, client, Phase.OPEN
            return known is None
        finally:
            self._is_opening = False

    def _attach(self, info: RunInfo, can_strand: bool) -> RunClient | None:
        if self._discovery.read("finished"):
            self.give_up()
            return None
        run = fault = None
        try:
            if not self._discovery.read("service-died"):
                run = opening.attach(info, self.metadata(), self.init)
        except ConnectionError as error:
            if not can_strand:
                raise RuntimeError(
                    f"Cannot reach W&B run {info.id}: {error}. The process that constructed this logger has ended, or"
                    f" is on another host. Construct a logger here instead; pass id={info.id!r} to continue that run."
                ) from error
            fault = f"this process cannot reach the run ({error})"
        client = RunClient(run, info, self._discovery, self._sender, fault)
        client.follow_labels()  # wandb 0.28 gives a process that attaches those that the run began with
        return client

    def _create(self, axis: bool, adopt: Run | None) -> RunClient | None:
        users = adopt or opening.users_run(self.init)
        run = users or opening.create(self.init, self.service, axis)
        if not wandb_run.is_real(run):
            self.give_up(mock=lambda: run)
            return None
        client = RunClient(run, opening.describe(run), self._discovery, self._sender)
        annotate.note_labels(run, self._discovery)
        if users:
            self.owner = Owner.USER
        elif run.resumed:
            client.try_call("clear the last failure", lambda run: annotate.clear_earlier_failure(run, self._discovery))
        return client

    def publish(self) -> None:
        """Tell the host's other processes of the run."""
        if self.client:
            self._discovery.publish(self.client.info, self.metadata())

    # Closing

    def begin_closing(self) -> None:
        self.phase = Phase.CLOSING

    def close(self, exit_code: int, limit: float) -> None:
        """Finish the run, or if it is the script's own, leave it as it was found."""
        client = self.client
        try:
            self._discovery.write("finished")
            if client:
                self.learn(client.info, self.metadata())  # the script may still ask
                client.capture_console(False)
                if self.owner is Owner.USER:
                    client.release()
                else:
                    finish.finish(client, exit_code, limit)
        finally:
            self.client, self.phase = None, Phase.CLOSED
