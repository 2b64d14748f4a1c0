"""What happens to a run as a stage (``fit``, ``test``, a Fabric launch) begins and ends."""

import contextlib
import secrets
import threading
from collections.abc import Iterator

from lightning_wandb_xla.job import construction, failures, folder, notes, sharing, signals
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.job.sharing import Message
from lightning_wandb_xla.ranks import binding, cores, hosts
from lightning_wandb_xla.ranks.cores import ONLY_CORE, Core
from lightning_wandb_xla.run import opening
from lightning_wandb_xla.run.buffer import Buffer
from lightning_wandb_xla.session import closer, connecting, current, opener, writer
from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.state import Ender, Event, Writer
from lightning_wandb_xla.upstream import python, wandb_service

#: How many runs stay open once later loggers have taken their place. Each costs threads and file descriptors.
MOST_IDLE = 10


def take_over(keep: list[Context]) -> None:
    """Mark the idle runs as superseded by these, and set those beyond ``MOST_IDLE`` aside."""
    idle = [context for context in list(registry.active) if context not in keep and _is_idle(context)]
    for context in idle:
        context.apply(Event.SUPERSEDED, quietly=True)
    for context in idle[: max(0, len(idle) - MOST_IDLE)]:
        if context.channel.is_companion:  # the script cannot reach it
            closer.finish(context)
        else:
            closer.on_core_exit(context, None)
            closer.set_aside(context)


def _is_idle(context: Context) -> bool:
    is_ours = context.state.ender is Ender.THIS_PROCESS and context.channel.connection is not None
    has_sibling = bool(context.joined) and cores.thread_core() is not None
    return is_ours and context.state.is_used and not context.state.is_over and not context.uses and not has_sibling


@contextlib.contextmanager
def _in_stage(contexts: list[Context]) -> Iterator[None]:
    """Make the first of them current from now on, or else until the stage around this one goes on."""
    thread, depths = threading.get_ident(), registry.stage_depths
    outer = registry.current() if registry.is_in_stage() else None
    with contextlib.ExitStack() as uses:
        for context in contexts:
            uses.enter_context(writer.in_use(context))
            opener.reopen_at_next_use(context)
            context.on_change(context)
        if not contexts[0].state.is_over:
            current.choose(contexts[0])
        depths[thread] = depths.get(thread, 0) + 1
        try:
            yield
        finally:
            if (depth := depths.pop(thread, 0)) > 1:
                depths[thread] = depth - 1
            for context in contexts:
                context.mark_used()
            if outer is not None and not outer.state.is_over:
                current.choose(outer)


# In the launcher


@contextlib.contextmanager
def in_launcher(contexts: list[Context], workers: str | None, trains: bool, connects: bool) -> Iterator[None]:
    """Wrap a stage in its launcher. ``workers`` is "xla" or "spawn", or None if this process is a core."""
    error = None
    with _in_stage(contexts):
        if connects:
            connecting.install()
        if trains:
            take_over(keep=contexts)
        for context in contexts:
            if not context.state.is_over:
                _begin(context, has_workers=workers is not None)
        try:
            with signals.interrupt_stops_workers() if workers == "xla" else contextlib.nullcontext():
                yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            for context in contexts:
                if not context.state.is_over:
                    with context.once.trying("record how the stage ended"):
                        _end(context, workers is not None, error)


def _begin(context: Context, has_workers: bool) -> None:
    if has_workers:
        context.strategy_core = None  # an earlier stage ran in this process
    if context.state.ends_here:
        failures.clear(context.folder)
        if has_workers:
            context.folder.remove(*context.folder.read_all(notes.WATCHES.each))
        wandb_service.forget_exit_code()  # Lightning calls sys.exit(1) on Ctrl-C, and the script has caught that
    context.features.each(lambda feature: feature.on_stage_start())
    if context.connection is not None:
        context.channel.flush()
        opener.publish(context)
    elif has_workers and context.learn_handle() is None:
        if run := opening.users_run(context.plan.init):
            opener.open_run(context, adopt=run)
        else:
            opener.prepare_for_worker(context)


def _end(context: Context, had_workers: bool, error: BaseException | None) -> None:
    if had_workers:
        if error is not None and failures.is_failure(error):
            failures.post(context.folder, None, failures.cause_of(None, error))
        if opener.open_if_created(context) is None and hosts.may_have_peers():
            context.apply(Event.OTHER_WRITES)
            context.buffer = Buffer()
    elif error is not None and not context.joined and not failures.has_ended_early(context.folder):
        closer.on_core_exit(context, error)  # it failed before it became a core
    context.features.each(lambda feature: feature.on_stage_end(had_workers))


# In each core


@contextlib.contextmanager
def in_core(contexts: list[Context]) -> Iterator[None]:
    error = None
    with _in_stage(contexts):
        try:
            yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            if cores.thread_core() is None:  # a PJRT thread leaves later, after its launcher's last sync
                core = contexts[0].core()
                if error and failures.is_failure(error) and core and core.world != 1 and python.in_child():
                    failures.announce(core.ordinal, error)
                for context in contexts:
                    if not context.state.is_over:
                        closer.on_core_exit(context, error)


def start_thread() -> None:
    """Have a PJRT thread join each logger that its process has received, before the script's function runs."""
    for context in list(registry.active):
        if context in registry.received:
            binding.bind()
            opener.open_for_writer(context, create=False)
            _start_features(context)


def join_alone(context: Context) -> None:
    """Begin to work as a core, with no word from a strategy and none to the other cores."""
    opener.publish(context)  # a process group may be younger than the run
    _start_features(context)


def _start_features(context: Context) -> None:
    for other in list(registry.active):
        if other is not context and not other.uses:
            other.features.each(lambda feature: feature.on_core_switch())
    if not context.state.is_over:
        context.watches.tell_other_ranks()
        context.features.each(lambda feature: feature.on_core_start(context.core() or ONLY_CORE))


def join(context: Context, core: Core) -> None:
    """Take the rank that a strategy gives. The writer opens the run, and every core learns of it or of its error."""
    if cores.thread_core() is None:
        _set_strategy_rank(context, core)
    error = None
    try:
        opener.open_for_writer(context)
    except Exception as caught:
        error = caught
    if error is None and context.state.is_over and context.state.mock is None and core.ordinal == 0:
        context.once("finished", "This logger's run has been finished, so it records nothing. Construct a new logger.")
    is_threaded = cores.thread_core() is not None
    is_known = is_threaded and context.state.predates_workers and not core.has_other_hosts
    if core.world != 1 and not is_known:  # even if the run has been finished, which the other ranks may not know
        message = sharing.exchange(_message(context, core, error), core)
        if message.error and error is None:
            raise RuntimeError(f"Rank 0 could not open the W&B run: {message.error}")
        context.ledger.begin(message.stage or context.ledger.stage)
        if message.handle and core.ordinal != 0:
            _follow_writer(context, core, message)
    if error is not None:
        raise error
    _start_features(context)


def _set_strategy_rank(context: Context, core: Core) -> None:
    if core.world == 1 and context.state.writer is Writer.ANOTHER_PROCESS:  # a lone stage after a distributed one
        core = core._replace(ordinal=context.strategy_core.ordinal if context.strategy_core else 1)
    elif core.world == 1 and context.construction is not None and not context.construction.is_first:
        _become_standalone_job(context, context.construction.number)
    context.strategy_core = core
    context.apply(Event.OTHER_WRITES if core.ordinal else Event.WRITES)


def _become_standalone_job(context: Context, number: int) -> None:
    """Leave the job that this process seemed part of, which must not take its exit for a core's death."""
    context.depart(*context.joined)
    context.construction = construction.as_standalone_job(number)
    context.key = context.construction.key
    context.folder.move(folder.path_for(context.key))
    context.directory.withdraw()
    context.apply(Event.SPLIT_OFF)


def _message(context: Context, core: Core, error: Exception | None) -> Message:
    if error is not None:
        return Message(error=failures.summary(error))
    if core.ordinal != 0 or (handle := context.learn_handle()) is None:
        return Message()
    return Message(handle, context.details(), str(context.folder.path), core.host, secrets.token_hex(4))


def _follow_writer(context: Context, core: Core, message: Message) -> None:
    handle = Handle(*message.handle)
    details = Details(*message.details) if message.details else None
    is_writers_host = message.host == core.host
    if context.connection is None:
        context.apply(Event.LEARNED, handle=handle)
        context.directory.learn(details)
        if context.construction is not None:
            _move_to_hosts_folder(context, core, message)
        if not is_writers_host and details:
            context.directory.pass_on(handle, details)
    if context.plan.options.has_companions and not is_writers_host and core.local == 0 and not context.state.is_over:
        with context.once.trying("open this host's own run"):
            opener.open_companion(context, core.host)


def _move_to_hosts_folder(context: Context, core: Core, message: Message) -> None:
    """Share one folder with the host's other ranks. Under torchrun or SLURM each had its own until now."""
    path, is_writers_host = message.folder, message.host == core.host
    if not is_writers_host:
        path = folder.path_for(f"{message.folder.rpartition('/')[2]}-host{core.host}")
    if str(context.folder.path) != path:
        closer.on_core_exit(context, None)
        context.folder.move(path)
        context.folder.create()
        context.apply(Event.CLAIMED if core.local == 0 and not is_writers_host else Event.HANDED_OVER)
        context.enter()
