"""The interface between the adapters and a logger's run. It decides little, and delegates."""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from lightning_wandb_xla.job.handle import Handle
from lightning_wandb_xla.metrics.watch_list import WatchList
from lightning_wandb_xla.ranks.cores import ONLY_CORE, Core
from lightning_wandb_xla.run.plan import Plan
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.run.stand_in import StandIn
from lightning_wandb_xla.session import closer, opener, stages, writer
from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.role import Role
from lightning_wandb_xla.session.state import Phase, State


@dataclasses.dataclass(frozen=True)
class Session:
    """One logger's W&B run in this process. Opens it, routes rows to it and finishes it."""

    _context: Context

    # Questions. None of them changes anything.

    @property
    def plan(self) -> Plan:
        return self._context.plan

    @property
    def state(self) -> State:
        return self._context.state

    @property
    def watches(self) -> WatchList:
        return self._context.watches

    def handle(self, wait: bool = False) -> Handle | None:
        """Return the run's identity, once it has one. ``wait`` for a run that the writer is creating just now."""
        return self._context.handle(wait)

    def role(self) -> Role:
        return self._context.role()

    # Logging. Every core makes these calls.

    def experiment(self, create: bool = True, expect_writer: bool = False) -> Any:
        """Return the run to its writer, and a stand-in to any other caller.

        With ``expect_writer``, the stand-in waits for the writer to create the run if it is asked for the run's id.
        """
        context = self._context
        if expect_writer:
            context.directory.expect(context.core())
        if create and context.enter() is not Role.STAND_IN:
            context.mark_used()
        # These two get the stand-in too, which opens the run only in order to write.
        is_plain_child = not context.state.ends_here and context.core() is None and context.connection is None
        if (is_plain_child and context.learn_handle()) or context.state.phase is Phase.SET_ASIDE:
            return context.stand_in
        return opener.live_run(context, create) or context.stand_in

    def log(self, row: Row, on_every_core: bool = True) -> None:
        """Record a row. Without ``on_every_core``, the caller may be the only core that logs it."""
        writer.log(self._context, row, on_every_core)

    def read_media(self, key: str, value: Any) -> Any:
        """Return the value with its XLA tensors on the host, or None if the caller has no use for it."""
        context = self._context
        is_wanted = context.enter() is not Role.STAND_IN
        value = context.channel.recorder.read_now(key, value, context.core() or ONLY_CORE, is_wanted)
        return value if is_wanted else None

    def all_cores_log(self, ordinal: int, keys: Iterable[str]) -> bool:
        """Note that this core logs these keys, and return whether every core is known to."""
        return self._context.channel.pending_keys.all_log(ordinal, keys)

    def call(self, what: str, work: Callable[[Any], object]) -> None:
        """Do ``work(run)`` if the caller is the writer. A fault costs a warning: "Could not <what>"."""
        if opener.open_for_writer(self._context) is not None:
            self._context.channel.call(what, work)

    def update_arguments(self, changed: dict[str, Any], source: str) -> None:
        """Follow new arguments for ``wandb.init``. A warning names ``source`` for those that come too late."""
        writer.update_arguments(self._context, changed, source)

    # What the training loop does

    def join(self, core: Core | None = None) -> None:
        """Begin to work as a core. Given a strategy's ``core``, every core must call it, and all agree on the run."""
        if core is None:
            stages.join_alone(self._context)
        else:
            stages.join(self._context, core)

    def progress(self, step: int | None = None) -> None:
        """Say that a batch has ended, or that training begins or goes on at ``step``."""
        self._context.features.each(lambda feature: feature.on_progress(step))

    def checkpoint_saved(self, source: str, checkpoints: list[dict[str, Any]], are_due: bool) -> None:
        """Say what a checkpoint callback keeps now. Unless they ``are_due``, they are uploaded as the stage ends."""
        context = self._context
        if opener.open_for_writer(context) is not None:
            context.set_plan(context.plan._replace(options=context.plan.options._replace(log_model=True)))
            context.features.each(lambda feature: feature.on_checkpoints(source, checkpoints, are_due))

    def flush(self) -> None:
        """Return once wandb's service has the writer's rows."""
        if opener.open_for_writer(self._context, create=False) is not None:
            self._context.channel.flush()

    def finish(self, exit_code: int | None = None, error: BaseException | None = None) -> None:
        """End the run if that is the caller's to do, and else hand over its rows. ``error`` is the caller's."""
        if error is not None and not self.state.is_over:
            closer.on_core_exit(self._context, error)
        closer.finish(self._context, exit_code)

    @property
    def stand_in(self) -> StandIn:
        """Only for pickles, which name it."""
        return self._context.stand_in

    def __deepcopy__(self, memo: object) -> "Session":
        return self


def in_launcher(
    sessions: list[Session], workers: str | None, trains: bool, connects: bool
) -> AbstractContextManager[None]:
    """Wrap a stage in the process that starts it.

    ``workers`` is "xla", "spawn", or None if this process is a core. ``connects``: the cores form a process group.
    """
    return stages.in_launcher([session._context for session in sessions], workers, trains, connects)


def in_core(sessions: list[Session]) -> AbstractContextManager[None]:
    """Wrap one core's part of a stage."""
    return stages.in_core([session._context for session in sessions])


def is_any_alive() -> bool:
    """Whether any logger or run of this process still has a session."""
    return any(registry.known)
