"""One logger's run, as one process sees it. Every copy of the logger in a process shares it.

Guaranteed: a run is created or attached once a process, under a lock, and only for the writer; only its owner ends it;
copying calls nothing in wandb. Not guaranteed: any order between rows from different threads of the writer.
"""

import abc
import dataclasses
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from lightning_wandb_xla.notices import Once, warn
from lightning_wandb_xla.ranks import binding, cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run import birth, ending, failures, models, opening, options, origin, process, sharing
from lightning_wandb_xla.run.board import Board
from lightning_wandb_xla.run.handle import Handle
from lightning_wandb_xla.run.link import Link
from lightning_wandb_xla.run.outbox import Outbox
from lightning_wandb_xla.run.standin import Journal, StandIn
from lightning_wandb_xla.upstream import lightning, python, xla
from lightning_wandb_xla.upstream import wandb as upstream

#: A process that has logged this much without launching anything is taken to be its own job.
JOURNAL_LIMIT = 1000
LOST = "lost_rows"


class Session(abc.ABC):
    """What involves tensors is left to ``metrics.recorder``."""

    #: What a copy in another process gets, beside the handle.
    TRAVELS: tuple[str, ...] = ("journal", "service", "finished", "known_from_birth", "per_core", "axis")

    def __init__(self, key: str, init: dict[str, Any]) -> None:
        self.key, self.init, self.board = key, init, Board(key)
        self.handle: Handle | None = None
        self.journal = Journal()
        self.service: str | None = None  # where the writer is to create the run
        self.finished = False
        self.known_from_birth = False  # every core gets the handle with the logger
        self.per_core = False
        self.axis = True  # plot against Lightning's step, and not against wandb's
        self._inherited: list[Link] = []
        self._reset()

    def _reset(self) -> None:
        """Everything that belongs to one process."""
        self.link: Link | None = None
        self.seat: Core | None = None  # what a strategy said
        self.joined: set[int] = set()
        self.origin: origin.Origin | None = None  # None if it was constructed elsewhere
        self.owned = False  # this process ends the run
        self.adopted = False  # no: the user does
        self.arrived = False  # it was pickled to this process
        self.outsider = False  # another process is known to write this run
        self.undecided = False  # another launcher may be about to create it
        self.awaited: bool | None = None  # another core is creating it now; False once we have waited
        self.exit_code: int | None = None  # of a `finish` that has to wait until the process exits
        self.stages = 0  # in progress
        self.trained = self.superseded = False
        self.once = Once()
        self.stand_in = StandIn(self)
        self._outbox: Outbox | None = None
        self._lock = threading.RLock()
        self._opening = self._ending = False
        self._lost = 0
        self._shown: list[list[str]] = []

    # Ownership and copies

    def own(self) -> None:
        if not self.owned:
            self.owned = True
            process.boards.append(self.board.create())

    def __deepcopy__(self, memo: Any) -> "Session":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: getattr(self, name) for name in self.TRAVELS}
        handle = self.refresh()
        return birth.arrive, (type(self), self.key, {} if handle else options.without_key(self.init), handle, state)

    def forked(self) -> None:
        if self.link is not None:
            self._inherited.append(self.link)  # never collected: its sockets are the parent's too
            self.refresh()
        self.board = Board(self.board.key)  # with a lock that no thread holds
        self._reset()

    # Who and what

    def core(self) -> Core | None:
        return cores.thread_core() or self.seat or cores.process_core()

    def holds(self, run: Any) -> bool:
        return self.link is not None and self.link.run is run

    def refresh(self) -> Handle | None:
        """The handle, with the config as it is now."""
        if self.link is not None and self.link.run is not None and self.handle is not None:
            config, locked = upstream.config_of(self.link.run)
            self.handle = dataclasses.replace(self.handle, config=config, locked=locked)
        return self.identity(wait=False)

    def identity(self, wait: bool = True) -> Handle | None:
        if self.handle is None:
            wait = wait and bool(self.awaited)
            self.handle = sharing.look_up(self, wait)
            if wait:
                self.awaited = False
        return self.handle

    def writer(self, create: bool = True) -> Link | None:
        """The open run if the caller is its writer, else None. ``create=False`` attaches at most."""
        if self.finished or not self._is_writer():
            return None
        if self.link is not None and not self._opening:
            return self.link
        return self.open() if create or self.identity(wait=False) else None

    def _is_writer(self) -> bool:
        core = cores.thread_core() or self.seat
        if core is None and self.link is not None and self.origin is not None and not self.joined:
            return True
        if cores.is_helper_process() or python.importing_main_again():
            return False
        if core := core or cores.process_core():
            if core.ordinal not in self.joined:
                self._join(core)
            return core.ordinal == 0
        if self.outsider or (xla.in_worker() and python.in_child()):
            return False
        return (self.owned and self.board.has("run")) or (not self.undecided and lightning.process_rank() == 0)

    def _join(self, core: Core) -> None:
        self.joined.add(core.ordinal)
        binding.bind()
        process.arm()
        failures.arrive(self.board, core.ordinal)

    def open(self, adopt: Any = None) -> Link | None:
        with self._lock:
            if self.link is None and not self._opening and not self.finished:  # wandb reads wandb.run as it starts
                self._opening = True
                try:
                    journal = opening.open_run(self, adopt)
                finally:
                    self._opening = False
                self.undecided, self.journal = False, Journal()
                process.arm()
                if journal is not None and self.link is not None:
                    journal.replay(self.link.run)
                self.capture_console(process.current is self)
            return None if self._opening else self.link

    @property
    def experiment(self) -> Any:
        link = self.writer()
        return self.stand_in if link is None or link.run is None or link.dead else link.run

    def capture_console(self, on: bool) -> None:
        if self.link is not None and not self.adopted:
            self.link.capture_console(on, _is_first_core if python.in_child() else None)

    # Writes

    @abc.abstractmethod
    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        """What ``run.log`` becomes."""

    @abc.abstractmethod
    def watch(self, *args: Any, **kwargs: Any) -> None:
        """What ``run.watch`` becomes."""

    @abc.abstractmethod
    def unwatch(self, models: Any = None) -> None:
        """What ``run.unwatch`` becomes."""

    @abc.abstractmethod
    def enqueue(self, job: Callable[[], None]) -> None:
        """Run ``job`` on the outbox's thread, after the rows that the caller has logged."""

    def after_rows(self, job: Callable[[], None]) -> None:
        if self._in_order():
            self.enqueue(job)
        else:
            job()

    def wait_for_rows(self) -> None:
        if self._in_order():
            self.outbox.flush()

    def _in_order(self) -> bool:
        """Our own threads go straight to wandb: they must get through even if the outbox is stuck."""
        ours = threading.current_thread().name.startswith("lightning-wandb-xla")
        return self._outbox is not None and not (ours or self._ending)

    def _remembers(self) -> bool:
        """Whether this process may yet turn out to be the one that creates the run."""
        if self.origin is None or self.finished or self.outsider or self.seat or cores.thread_core():
            return False
        return self.link is None and not cores.is_helper_process()

    def remember_config(self, values: dict[str, Any]) -> None:
        if self._remembers():
            self.journal.config.update(values)

    def remember(self, method: str, *args: Any, **kwargs: Any) -> None:
        if self._remembers() and len(self.journal.calls) < JOURNAL_LIMIT:
            self.journal.calls.append((method, args, kwargs))
            if len(self.journal.calls) == JOURNAL_LIMIT:
                self._stop_waiting()

    def _stop_waiting(self) -> None:
        """No strategy has come, so Lightning's rank stands."""
        if self.undecided and self.owned and not self.outsider and lightning.process_rank() == 0:
            self.undecided = False
            self.writer()

    @property
    def outbox(self) -> Outbox:
        if self._outbox is None:
            with process.lock:
                self._outbox = self._outbox or Outbox(self.lose)
        return self._outbox

    def lose(self, cause: str) -> None:
        self._lost += 1
        self.once(cause.partition("(")[0], f"Rows are being lost because {cause}. The run's {LOST!r} will count them.")

    def flush(self) -> None:
        """Return once wandb's service has every row that is ready, or at a deadline. Any thread may call it."""
        link, outbox = self.link, self._outbox
        if outbox is not None:
            if link is not None:
                outbox.put(link.history.flush)
            if not outbox.flush():
                self.once("stuck", "wandb or the device has stopped answering, so the last rows may be lost.")
        if link is not None:
            link.acknowledge()
        if self._lost:
            self.board.post(f"lost-{os.getpid()}", self._lost)

    # Endings

    def tick(self) -> None:
        """Twice a second, where the run is open."""
        self.show_failures()

    def show_failures(self) -> None:
        link, found = self.link, failures.found(self.board)
        if link is not None and link.live and found != self._shown:
            self._shown = found
            failures.show(link.run, found)

    @abc.abstractmethod
    def needs_a_common_sync(self) -> bool:
        """Whether the calling core holds rows that it must not compute without the others."""

    @abc.abstractmethod
    def settle(self, error: BaseException | None) -> None:
        """The calling core is done: give up whatever it still holds."""

    def leave(self, error: BaseException | None) -> None:
        """The calling core, or the launcher, is done for now."""
        core = self.core()
        ordinal = None if core is None else core.ordinal
        if error is not None and failures.is_failure(error):
            failures.post(self.board, ordinal, error)
        else:
            error = None
        try:
            self.settle(error)
            if not ordinal:
                models.upload(self, final=False)
            self.flush()
        finally:
            if ordinal is not None:
                self.joined.discard(ordinal)
                failures.depart(self.board, ordinal)

    def open_if_created(self) -> Link | None:
        """For the owner of a run that a worker may have created."""
        if self.link is None and self.board.has("run") and not self.board.has("finished"):
            try:
                self.open()
            except RuntimeError as error:
                self.once("unreachable", str(error))
        return self.link

    def finish(self, exit_code: int | None = None) -> None:
        """End the run if the caller owns it; otherwise hand over the caller's rows."""
        if self.finished or cores.is_helper_process():
            return
        if self.needs_a_common_sync():  # perhaps no other core has called this
            self.exit_code = exit_code
            return self.flush()
        self.leave(None)
        core = cores.thread_core()
        if self.owned and (core is None or core.ordinal == 0):
            self.end(exit_code)
        elif self.origin is not None and core is None and self.link is None:  # another rank's logger has ended
            self.finished = True
            process.remove(self)

    def finish_run(self, exit_code: int | None = None) -> None:
        """What ``run.finish`` becomes. For an adopted run this is the user's own call."""
        self.adopted = False
        self.finish(exit_code)

    def end(self, exit_code: int | None, limit: float | None = None) -> None:
        with process.lock:
            if self._ending or self.finished:
                return
            self._ending = True
        if self.journal.config or self.journal.calls:
            self._stop_waiting()
        link = self.open_if_created()
        try:
            self.wrap_up()
        except Exception as error:
            warn(f"The run's last updates failed: {error!r}")
        finally:
            self.finished = True
            process.remove(self)
            self.board.post("finished")
            self.link, self._ending = None, False
            if link is not None:
                link.close()
                if self.adopted:
                    upstream.release(link.run)
                else:
                    failed = int(bool(failures.found(self.board)))
                    ending.finish(link, failed if exit_code is None else exit_code, limit)

    def wrap_up(self) -> None:
        """The owner's last writes."""
        models.upload(self, final=True)
        self.flush()
        self.show_failures()
        if self._outbox is not None:
            self._outbox.close()
            self._outbox = None
        lost = sum({**self.board.read_all("lost-"), f"lost-{os.getpid()}": self._lost}.values())
        if lost and self.link is not None and self.link.live:
            self.link.run.summary[LOST] = lost


def _is_first_core() -> bool:
    core = cores.thread_core()
    return core is None or core.ordinal == 0
