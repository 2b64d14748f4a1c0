"""Connects a Trainer's stages to our sessions. A Trainer without our logger passes straight through."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lightning_wandb_xla.adapter import resume
from lightning_wandb_xla.rank import strategy_rank, thread_rank
from lightning_wandb_xla.session import shutdown, stage
from lightning_wandb_xla.session.holder import is_ours, sessions_of
from lightning_wandb_xla.session.join import join
from lightning_wandb_xla.session.plugins import Workers
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.util import nested, xla
from lightning_wandb_xla.util.patch import TRAINERS, Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
    from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
    from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

patches, _slurm_patches = Patches(), Patches()

# What Fabric shares


def our_loggers(candidates: Iterable[object]) -> list[Any]:
    return list(filter(is_ours, candidates))


def launch(candidates: Iterable[object], strategy: Any, trains: bool) -> contextlib.AbstractContextManager[None]:
    """Wrap a stage in the process that starts it."""
    for logger in our_loggers(candidates):
        logger._prepare_stage()
    workers = None
    if nested.is_a(strategy.launcher, "_XLALauncher"):
        workers = Workers.XLA
    elif nested.is_a(strategy.launcher, "_MultiProcessingLauncher"):
        workers = Workers.MULTIPROCESSING
    return stage.launch(sessions_of(candidates), workers, trains)


@contextlib.contextmanager
def as_rank(sessions: list[Session], trainer: "Trainer | None" = None) -> Iterator[None]:
    """Wrap one rank's part of a stage."""
    with stage.as_rank(sessions, trainer), contextlib.ExitStack() as stack:
        if trainer and trainer.state.fn != "fit":
            from lightning_wandb_xla.numbers import steps

            stack.enter_context(steps.at_checkpoints_step(trainer))
        if xla.is_running():
            from lightning_wandb_xla.xla import lightning

            stack.enter_context(lightning.settled(trainer))
        yield


def join_as_rank(sessions: list[Session], strategy: object) -> None:
    bind_thread()
    defer_reads(sessions)
    rank = strategy_rank(strategy)
    join(sessions, rank)
    if rank.world_size != 1 and xla.is_running():
        from lightning_wandb_xla import self_log
        from lightning_wandb_xla.numbers import checks

        for patches in (checks.xla_patches, self_log.patches):
            patches.apply_while_alive(sessions[0])


def bind_thread() -> None:
    """Make Lightning's rank follow the calling thread, if that is one of PJRT's."""
    if thread_rank():
        from lightning_wandb_xla.xla import threads

        threads.bind()


def defer_reads(sessions: list[Session]) -> None:
    if xla.is_running():
        from lightning_wandb_xla.xla import lightning

        for session in sessions:
            lightning.patches.apply_while_alive(session)


# The Trainer


def own_values(metrics: Mapping[str, object]) -> dict[str, object]:
    """Return this rank's own part in those of the metrics that the Trainer has synced."""
    from lightning_wandb_xla import self_log

    return {name: value for name, value in self_log.unsynced_values().items() if name in metrics}


def _correct_numbers(trainer: "Trainer", session: Session) -> None:
    if trainer.strategy.root_device.type == "xla":
        from lightning_wandb_xla.numbers import means, objects

        if means.is_rounded():
            means.xla_patches.apply_while_alive(session)
        # Under SPMD the value is whole already, and another strategy's ranks need not be XLA's.
        if trainer.world_size > 1 and nested.is_a(trainer.strategy, "XLAStrategy") and not xla.is_spmd():
            objects.patches.apply_while_alive(session)
    elif trainer.world_size > 1:
        from lightning_wandb_xla.numbers import means

        means.correct_counts(session)


def follow_watches(trainer: "Trainer") -> None:
    """Have each watch plot against this Trainer's step, and begin those that ``watch_model`` asks for."""
    for logger in our_loggers(trainer.loggers):
        if logger._watch_model or logger._session.has_watches:
            logger._session.watches().follow(trainer, logger._watch_model, logger._watch_log_freq)


@patches.wrap(
    TRAINERS,
    "trainer.call:_call_and_handle_interrupt",
    why="No hook runs in the main process before the workers start, or in a worker that fails.",
)
def _run_stage(
    original: Callable[..., object],
    trainer: "Trainer",
    function: Callable[..., object],
    *args: object,
    **kwargs: object,
) -> object:
    if not our_loggers(trainer.loggers):
        return original(trainer, function, *args, **kwargs)
    with launch(trainer.loggers, trainer.strategy, trains=trainer.state.fn == "fit"):
        return original(trainer, functools.partial(_run_rank, trainer, function), *args, **kwargs)


def _run_rank(trainer: "Trainer", function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with as_rank(sessions_of(trainer.loggers), trainer):
        return function(*args, **kwargs)


@patches.wrap(
    TRAINERS,
    "trainer.connectors.data_connector:_DataConnector.prepare_data",
    why="No hook runs on every rank once its rank is known and before prepare_data, which may need the run.",
)
def _prepare_data(original: Callable[..., None], connector: "_DataConnector") -> None:
    trainer = connector.trainer
    sessions = sessions_of(trainer.loggers)
    if sessions:
        join_as_rank(sessions, trainer.strategy)
        _correct_numbers(trainer, sessions[0])
        if xla.is_running():
            from lightning_wandb_xla.xla import lightning

            lightning.install_for_bar(trainer)
    for session in sessions:
        if "SLURM_JOB_ID" in os.environ:
            _slurm_patches.apply_while_alive(session)
        if session.options.per_core:
            from lightning_wandb_xla import self_log

            self_log.patches.apply_while_alive(session)
    if trainer.state.fn == "fit":
        follow_watches(trainer)
    original(connector)


@_slurm_patches.wrap(
    TRAINERS,
    "trainer.connectors.signal_connector:_SignalConnector._slurm_sigusr_handler_fn",
    why="No hook says that the job is being requeued, and SLURM may then kill it with no SIGTERM that we hear.",
)
def _requeue(original: Callable[..., None], connector: "_SignalConnector", *args: object) -> None:
    if our_loggers(connector.trainer.loggers):
        shutdown.note_preemption()
    original(connector, *args)


@patches.wrap(
    TRAINERS,
    "trainer.connectors.checkpoint_connector:_CheckpointConnector.dump_checkpoint",
    why="on_save_checkpoint is skipped for weights-only checkpoints, which would not name their run.",
)
def _dump_checkpoint(
    original: Callable[..., dict[str, object]], connector: "_CheckpointConnector", *args: object, **kwargs: object
) -> dict[str, object]:
    checkpoint = original(connector, *args, **kwargs)
    checkpoint.update(resume.entry(sessions_of(connector.trainer.loggers), resume.AS_KEY))
    return checkpoint
