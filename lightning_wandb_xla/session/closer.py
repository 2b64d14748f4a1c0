"""Hands over a core's rows as it leaves, and finishes the run. ``state`` says when, and with which exit code.

Guaranteed: the run is ended once, and only by the process that ends it.
"""

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import failures, notes, signals
from lightning_wandb_xla.job.handle import Details
from lightning_wandb_xla.metrics import backlog, relay
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import ONLY_CORE
from lightning_wandb_xla.run import ending, losses
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.session import opener, state
from lightning_wandb_xla.session.context import DEADLINE, Context
from lightning_wandb_xla.session.state import Ender, Event, Phase
from lightning_wandb_xla.upstream import wandb_managed


def on_core_exit(context: Context, error: BaseException | None) -> None:
    """Note the caller's failure, if any, and hand over its rows. Raises only if its last graph fails on the device."""
    core, has_failed = context.core(), failures.is_failure(error)
    ordinal = None if core is None else core.ordinal
    # A forked helper's failure is not the job's.
    is_the_jobs = (core is not None or context.state.ends_here) and not cores.is_helper_process()
    try:
        if error is not None and has_failed and is_the_jobs:
            with context.once.trying("report the failure"):
                _note_failure(context, core, error)
        _drain_device_rows(context, has_failed)
    except RuntimeError as device_error:
        _note_failure(context, core, device_error)
        raise
    finally:
        with context.once.trying("hand over the last rows"):
            _hand_over(context, core or ONLY_CORE, error)
        if ordinal is not None:
            context.depart(ordinal)


def _note_failure(context: Context, core: cores.Core | None, error: BaseException) -> None:
    ordinal = None if core is None else core.ordinal
    cause = failures.cause_of(ordinal, error)
    context.ledger.tell(core, cause)  # first, so that the run never shows an echo whose cause is known
    failures.post(context.folder, ordinal, cause)


def _drain_device_rows(context: Context, has_failed: bool) -> None:
    try:
        if not has_failed:  # the other cores hold the same, and will compute it too
            backlog.of_this_core().compute_the_rest()
    finally:
        with context.once.trying("read the last rows from the device"):
            backlog.of_this_core().abandon()
        with context.once.trying("give the other loggers their last rows"):
            relay.of_this_core().deliver(wait=True)


def _hand_over(context: Context, core: cores.Core, error: BaseException | None) -> None:
    if core.ordinal == 0 and context.connection is not None:
        context.watches.warn_of_what_was_missed()
    context.features.each(lambda feature: feature.on_core_end(core, error))
    context.channel.flush()
    if not context.state.ends_here:
        context.channel.report_losses()


def finish(context: Context, exit_code: int | None = None) -> None:
    """End the run if that is the caller's to do. Otherwise hand over the caller's rows."""
    if context.state.phase is Phase.FINISHED or cores.is_helper_process():
        return
    if backlog.of_this_core().has_pending() and (context.core() or ONLY_CORE).world != 1:
        # Perhaps no other core has called this, and so would not help to compute those rows.
        context.apply(Event.FINISH_POSTPONED, quietly=True, postponed_exit_code=exit_code)
        return context.channel.flush()
    with signals.protected():
        if exit_code and context.state.phase is Phase.SET_ASIDE:
            opener.open_run(context)  # to give it that code
        on_core_exit(context, None)
        if context.state.ends_here and cores.thread_ordinal() == 0:
            finish_run(context, exit_code)
        elif context.construction is not None and cores.thread_core() is None and context.connection is None:
            detach(context)


def detach(context: Context) -> None:
    """Stop logging here. Another process will finish the run."""
    context.apply(Event.GAVE_UP)
    _stop_threads(context)


def finish_run(context: Context, exit_code: int | None, limit: float | None = None) -> None:
    """End the run for good. A second caller waits for the first, since the process may be about to exit."""
    with deadline.holding(context.ending, DEADLINE) as is_held, signals.protected():
        if is_held and not context.state.is_over:
            _end(context, exit_code, limit, is_for_good=True)


def set_aside(context: Context) -> None:
    """Finish an idle run on W&B, until the script writes to it again."""
    with deadline.holding(context.ending, DEADLINE) as is_held, signals.protected():
        if is_held and context.state.phase is Phase.OPEN and not context.uses:
            _end(context, None, None, is_for_good=False)


def _end(context: Context, exit_code: int | None, limit: float | None, is_for_good: bool) -> None:
    with context.once.trying("open the run to end it"):
        if context.buffer:
            opener.assume_single_process(context)
        opener.open_if_created(context)
    with deadline.holding(context.opening, DEADLINE):  # another thread may be opening it
        connection = context.connection
        context.apply(Event.END_BEGAN, quietly=True)
    if context.uses and not is_for_good:  # a write has just begun, and may have found the run open
        return context.apply(Event.END_WITHDRAWN, quietly=True)
    context.on_change(context)
    try:
        code = _exit_code(context, exit_code)
        if connection is None and context.plan.options.has_companions:
            with context.once.trying("open this host's own run to end it"):
                connection = opener.open_companion(context)
                context.folder.remove(notes.COMPANION)
        with context.once.trying("make the run's last updates"):
            _write_last_updates(context)
        context.folder.post(notes.FINISHED)
        if connection is not None:
            _disconnect(context, connection, code, limit, is_for_good)
    finally:
        context.renew_channel()
        context.apply(Event.ENDED if is_for_good else Event.SET_ASIDE)


def _exit_code(context: Context, asked: int | None) -> int:
    if (core := context.core()) is not None and core.ordinal == 0:
        context.ledger.poll(core)
        context.ledger.wait()
    if asked == 0:
        failures.clear(context.folder)
    judged = failures.judge(context.folder)
    code = state.exit_code(asked, has_failed=bool(judged.failures), is_cut_short=judged.is_cut_short)
    if code == 0:
        context.folder.remove(notes.EARLIER_FAILURE)
    return code


def _write_last_updates(context: Context) -> None:
    channel = context.channel
    try:
        context.features.each(lambda feature: feature.before_last_flush())
        channel.flush()
        context.features.each(lambda feature: feature.after_last_flush())
    finally:
        _stop_threads(context)
    channel.report_losses(is_last=True)
    if lost := channel.losses.of_all_processes():
        channel.call("count the lost rows", lambda run: run.summary.update({losses.KEY: lost}))


def _stop_threads(context: Context) -> None:
    context.channel.sender.close()
    context.features.close()


def _disconnect(context: Context, connection: Connection, code: int, limit: float | None, is_for_good: bool) -> None:
    if not context.channel.is_companion:
        context.directory.learn(Details.of(connection.run) if connection.run else None)  # the script may still ask
    connection.capture_console(False)
    if context.state.ender is Ender.USER:
        return connection.give_back()
    if not is_for_good and connection.run is not None and not connection.is_dead:
        with context.once.trying("read the run before it is set aside"):
            connection.call(lambda: context.stand_in.remember(connection.run))
    ending.finish(connection, code, limit)
    if not is_for_good and connection.run is not None:
        wandb_managed.forward(connection.run, context.stand_in)
