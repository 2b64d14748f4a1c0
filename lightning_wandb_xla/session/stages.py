"""What happens to a run as a stage (``fit``, ``test``, a Fabric launch) begins and ends."""

import contextlib
from collections.abc import Iterator

from lightning_wandb_xla.job import failures, folder, sharing, signals
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.job.sharing import Message
from lightning_wandb_xla.ranks import cores, hosts
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run import opening
from lightning_wandb_xla.session import process
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.state import Event, Writer
from lightning_wandb_xla.upstream import python, wandb_service


@contextlib.contextmanager
def in_launcher(sessions: list[Session], workers: str | None, trains: bool) -> Iterator[None]:
    """``workers`` is ``"xla"`` or ``"spawn"`` if the cores are other processes, and None if this one is a core."""
    error = None
    with process.stage(sessions):
        if trains:
            process.set_aside_idle(keep=sessions)
        for session in sessions:
            if not session.state.is_over:
                _begin(session, workers)
        try:
            with signals.interrupt_stops_workers() if workers == "xla" else contextlib.nullcontext():
                yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            for session in sessions:
                if not session.state.is_over:
                    with session.once.trying("record how the stage ended"):
                        _end(session, workers, error)


def _begin(session: Session, workers: str | None) -> None:
    if workers:
        session.callers.told(None)  # an earlier stage ran in this process
    if session.state.ends_here:
        failures.clear(session.folder)
        if workers:
            session.folder.remove(*session.folder.read_all("watch-"))
        wandb_service.forget_exit_code()  # Lightning calls sys.exit(1) on Ctrl-C, and the script has caught that
    if session.connection is not None:
        with session.once.trying("tell the other ranks of the run"):
            session.parts.show_failures()
            session.parts.flush()
            session.publish()
    elif workers and session.handle(wait=False) is None:
        if run := opening.users_run(session.plan.init):
            session.open(adopt=run)
        else:
            session.prepare()


def _end(session: Session, workers: str | None, error: BaseException | None) -> None:
    if workers:
        if error is not None and failures.is_failure(error):
            failures.post(session.folder, None, error)
        if session.open_if_created() is None and hosts.may_have_peers():
            session.apply(Event.OTHER_WRITES)
            session.drop_buffer()
        session.parts.upload_checkpoints(final=True)
        if error is None:
            session.parts.pending_keys.check(all_have_left=True)
    elif error is not None and not session.callers.joined and not failures.found(session.folder):
        session.leave(error)  # it failed before it became a core
    session.parts.show_failures()


@contextlib.contextmanager
def in_core(sessions: list[Session]) -> Iterator[None]:
    error = None
    with process.stage(sessions):
        try:
            yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            if cores.thread_core() is None:  # a PJRT thread leaves later, after its launcher's last sync
                core = sessions[0].core()
                if error and failures.is_failure(error) and core and core.world != 1 and python.in_child():
                    failures.announce(core.ordinal, error)
                for session in sessions:
                    if not session.state.is_over:
                        session.leave(error)


def join(session: Session, core: Core, tell_all_hosts: bool) -> None:
    """A strategy has said which core this is. The writer opens the run, and every core learns of it or of its error."""
    _take_rank(session, core)
    error, features = None, session.plan.features
    try:
        if session.writer() is None and session.state.is_over and session.mock is None and core.ordinal == 0:
            session.once(
                "finished", "This logger's run has been finished, so it records nothing. Construct a new logger."
            )
    except Exception as caught:
        error = caught
    is_threaded = cores.thread_core() is not None
    is_known = is_threaded and session.state.predates_workers and not cores.on_several_hosts(core)
    if core.world != 1 and not is_known:  # even if the run has been finished, which the other ranks may not know
        is_wanted = tell_all_hosts or features.per_core or features.monitors or not is_threaded
        message = sharing.exchange(_message(session, core, is_wanted, error), core)
        if message.error and error is None:
            raise RuntimeError(f"Rank 0 could not open the W&B run: {message.error}")
        if message.handle and core.ordinal != 0:
            _follow(session, core, message)
    if error is not None:
        raise error
    process.monitor(session)


def _take_rank(session: Session, core: Core) -> None:
    if cores.thread_core() is None:
        if core.world == 1 and session.state.writer is Writer.ANOTHER_PROCESS:  # a lone stage after a distributed one
            core = core._replace(ordinal=session.callers.strategy_core.ordinal if session.callers.strategy_core else 1)
        elif core.world == 1 and session.callers.construction is not None and not session.callers.construction.is_first:
            session.split_off()
        session.callers.told(core)
        session.apply(Event.OTHER_WRITES if core.ordinal else Event.WRITES)


def _message(session: Session, core: Core, is_wanted: bool, error: Exception | None) -> Message:
    if error is not None:
        return Message(error=failures.summary(error))
    if core.ordinal != 0 or not is_wanted or (handle := session.handle(wait=False)) is None:
        return Message()
    return Message(handle, session.details(), str(session.folder.path), core.host)


def _follow(session: Session, core: Core, message: Message) -> None:
    handle, details = Handle(*message.handle), message.details and Details(*message.details)
    is_writers_host = message.host == core.host
    if session.connection is None:
        session.apply(Event.LEARNED, handle)
        session.directory.learn(details)
        if session.callers.construction is not None:
            key = message.folder.rpartition("/")[2]
            _move(
                session, message.folder if is_writers_host else folder.path_for(f"{key}-host{core.host}"), core, message
            )
        if not is_writers_host and details:
            session.directory.pass_on(handle, details)
    if session.plan.features.has_companions and not is_writers_host and core.local == 0 and not session.state.is_over:
        with session.once.trying("open this host's own run"):
            session.open_companion(core.host)


def _move(session: Session, path: str, core: Core, message: Message) -> None:
    """Ranks that were started from outside, by torchrun or SLURM, each have a folder of their own until now."""
    if str(session.folder.path) != path:
        session.leave(None)
        session.folder.move(path)
        session.folder.create()
        session.apply(Event.CLAIMED if core.local == 0 and core.host != message.host else Event.HANDED_OVER)
        session.role()  # to join it there
