"""Creates the run, attaches to it or adopts the script's own, and replays the calls that came before it existed.

Guaranteed: that happens once a process, under a lock, and only for the writer or the process that ends the run.
"""

import os
import secrets
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.job import credentials, folder, notes
from lightning_wandb_xla.job.handle import Handle
from lightning_wandb_xla.ranks import hosts
from lightning_wandb_xla.ranks.cores import ONLY_CORE
from lightning_wandb_xla.run import buffer, labels, opening, options, report
from lightning_wandb_xla.run.buffer import Buffer
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.session.context import DEADLINE, Context
from lightning_wandb_xla.session.role import Role
from lightning_wandb_xla.session.state import Event, Phase, Writer
from lightning_wandb_xla.upstream import lightning, wandb_config, wandb_run, wandb_service


def open_for_writer(context: Context, create: bool = True) -> Connection | None:
    """Return the open run if the caller is its writer, else None. ``create=False`` attaches at most."""
    if context.enter() is not Role.WRITER:
        return None
    if (connection := context.connection) is not None and not context.state.is_opening:
        return connection
    exists = context.learn_handle() is not None and context.state.phase is Phase.OPEN
    return open_run(context) if create or exists else None


def live_run(context: Context, create: bool = False) -> Any:
    """Return wandb's run if the caller is its writer and the service is alive, else None."""
    connection = open_for_writer(context, create)
    return None if connection is None or connection.is_dead else connection.run


def open_if_created(context: Context) -> Connection | None:
    """Attach a launcher to a run that one of its workers has created."""
    may_be_open = context.state.phase in (Phase.NOT_CREATED, Phase.OPEN) and not context.folder.has(notes.FINISHED)
    return open_run(context) if may_be_open and context.folder.has(notes.RUN) else context.connection


def assume_single_process(context: Context) -> None:
    """No strategy gave a rank. If Lightning says rank 0, create the run here."""
    is_undecided = context.state.writer is Writer.UNKNOWN and not context.folder.has(notes.OTHER_HOSTS)
    if is_undecided and context.state.ends_here and lightning.process_rank() == 0:
        context.apply(Event.WRITES)
        open_for_writer(context)


def prepare_for_worker(context: Context) -> None:
    """Log in and start wandb's service, in a launcher that leaves the run's creation to the writer."""
    init = context.plan.init
    if hosts.may_be_pod():  # only the writer's host needs the key, and a host that raised would strand the others
        with context.once.trying("log in to W&B on this host"):
            init = opening.log_in(init)
    elif not hosts.has_nonzero_rank():
        init = opening.log_in(init)
    service = None if options.mode(init) == "disabled" else wandb_service.start()
    context.plan = context.plan._replace(init=init, service=service)
    context.on_change(context)


def publish(context: Context) -> None:
    """Tell the job's other processes of the run."""
    with context.once.trying("tell the other ranks of the run"):
        connection = context.connection
        if connection is not None and (details := context.details()) is not None:
            context.directory.publish(connection.handle, details)


def open_run(context: Context, adopt: Any = None) -> Connection | None:
    """Open the run in this process, whoever the caller is. Return None if it has ended, or is still being opened."""
    with deadline.holding(context.opening, DEADLINE) as is_held:
        if not is_held:
            context.once("opening", "Another thread is still opening the run, so what is logged now is not recorded.")
            return None
        _plan_to_reopen(context)
        if context.connection is None and not context.state.is_opening and not context.state.is_over:
            try:
                context.apply(Event.OPENING_BEGAN)  # wandb reads wandb.run as it starts, which must not come here again
                is_new = _connect(context, adopt)
            finally:
                context.apply(Event.OPENING_ENDED, quietly=True)
            kept, context.buffer = context.buffer, Buffer()
            if is_new and context.connection is not None:
                _replay(context, kept, context.connection)
            context.on_change(context)
        return None if context.state.is_opening else context.connection


def reopen_at_next_use(context: Context) -> None:
    """Have a run that was set aside created again, with the same id."""
    with deadline.holding(context.opening, DEADLINE):
        _plan_to_reopen(context)


def _plan_to_reopen(context: Context) -> None:
    if context.state.phase is not Phase.SET_ASIDE or context.state.handle is None:
        return
    init = options.placed_in_sweep(options.continuing(context.plan.init, context.state.handle.id), None)
    context.plan = context.plan._replace(init=init)
    if (last := context.directory.details()) is not None:  # the first arguments would undo what has changed since
        tags = [report.CLEARED if tag == report.TAG else tag for tag in last.tags]  # a failure is shown anew
        changed = {"name": last.name, "tags": tags or None, "notes": last.notes, "config": last.config}
        context.plan = context.plan.with_arguments(changed)
    if options.mode(init) == "offline" and (summary := context.stand_in.summary_of_its_own()):
        context.buffer.add(("summary", (summary,), {}))  # online, the server still has it
    labels.forget(context.folder)
    context.directory.withdraw()
    context.apply(Event.REOPENED)


def _connect(context: Context, adopt: Any) -> bool:
    """Return whether the run is new to the job."""
    known, fault, event = context.learn_handle(), None, Event.OPENED
    if known and context.folder.has(notes.FINISHED):
        context.apply(Event.GAVE_UP)
        return False
    if known:
        run, fault = _attach(context, known)
    elif run := adopt or opening.users_run(context.plan.init):
        event = Event.ADOPTED
        context.buffer.config = context.planned_arguments()["config"]
    else:
        run = _create(context)
    if not known and not wandb_run.is_real(run):
        context.apply(Event.GAVE_UP, mock=run)
        return False
    handle, channel = known or Handle.of(run), context.channel
    connection = Connection(run, handle, context.folder, channel.losses, fault)
    connection.intercept(context.source, channel.recorder.after_rows, channel.recorder.wait_for_rows)
    if run is not None:
        wandb_config.make_picklable(run.config, handle.id, credentials.hide_in)
    if event is Event.ADOPTED:
        connection.leave_console_alone()
    channel.connect(connection)
    context.features.open()
    context.apply(event, handle=handle)
    if context.state.writer is Writer.UNKNOWN:
        context.apply(Event.WRITES)
    return not known


def _create(context: Context) -> Any:
    init, wanted, service = context.plan
    needs_group = (wanted.per_core or wanted.monitors) and hosts.may_span_hosts(context.core())
    if needs_group and not os.environ.get("WANDB_RUN_GROUP"):  # the other hosts' runs will share it
        run_id = options.named_id(init) or secrets.token_hex(4)
        init = {"group": run_id, **init, "id": run_id}
    run = opening.create(init, service, wanted.axis)
    _note_earlier_failure(context, run)
    # A service ends with the process that started it. So does a run whose launcher has gone.
    if not context.state.ends_here and (wandb_service.is_ours() or not folder.launcher_is_alive(context.key)):
        context.apply(Event.CLAIMED)
    return run


def _note_earlier_failure(context: Context, run: Any) -> None:
    if wandb_run.is_real(run) and run.resumed and report.shows_failure(run):
        context.folder.post(notes.EARLIER_FAILURE, keep=False)


def _attach(context: Context, handle: Handle) -> tuple[Any, str | None]:
    """Return the run, or else why training has to go on without it."""
    if context.folder.has(notes.SERVICE_DIED):
        return None, None
    try:
        return opening.attach(handle, context.details(), context.plan.init), None
    except ConnectionError as error:
        if context.construction is not None or folder.launcher_is_alive(context.key):
            return None, f"this process cannot reach the run ({error})"
        raise RuntimeError(
            f"Cannot reach W&B run {handle.id}: {error}. The process that constructed this logger has ended, or is"
            f" on another host. Construct a logger here instead; pass id={handle.id!r} to continue that run."
        ) from error


def _replay(context: Context, kept: Buffer, connection: Connection) -> None:
    for call in kept.all_calls():
        with context.once.trying(f"apply the call of {call[0]} that came before the run existed"):
            if call[0] == "log":
                context.channel.recorder.record(Row(*call[1]), ONLY_CORE, connection)
            else:
                buffer.perform(connection.run, call)
    context.channel.losses.add(f"more than {buffer.LIMIT} calls came before the run existed", kept.dropped)
    publish(context)


def open_companion(context: Context, host: int | None = None) -> Connection | None:
    """Attach to the run in which a host that is not the writer's keeps its own values. With ``host``, create it."""
    channel, (init, _, service) = context.channel, context.plan
    if channel.connection is not None:
        return channel.connection
    if found := context.folder.read(notes.COMPANION):
        run = opening.attach(handle := Handle(*found), None, init)
    elif host is not None and (main := context.learn_handle()) is not None:
        run = opening.create_companion(main, host, init, service, "per_core")
        _note_earlier_failure(context, run)
        context.folder.post(notes.COMPANION, handle := Handle.of(run))
    else:
        return None
    channel.connect(Connection(run, handle, context.folder, channel.losses), is_companion=True)
    context.features.open()
    return channel.connection
