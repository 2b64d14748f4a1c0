"""What happens to a run as a stage (``fit``, ``test``, a Fabric launch) begins and ends."""

import contextlib
from collections.abc import Iterator, Sequence

from lightning_wandb_xla.ranks import cores, hosts
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run import failures, models, opening, options, origin, process, sharing, signals
from lightning_wandb_xla.run.board import Board
from lightning_wandb_xla.run.session import Session
from lightning_wandb_xla.run.standin import Journal
from lightning_wandb_xla.upstream import python
from lightning_wandb_xla.upstream import wandb as upstream


@contextlib.contextmanager
def in_launcher(sessions: Sequence[Session], workers: str | None, trains: bool) -> Iterator[None]:
    """``workers`` is ``"xla"`` or ``"spawn"`` if the cores are other processes, and None if this one is a core."""
    for earlier in list(process.sessions):
        if trains and earlier.trained and not (earlier.stages or earlier.adopted or earlier in sessions):
            earlier.finish()
            earlier.superseded = earlier.finished
    for session in sessions:
        _begin(session, workers)
    outer = process.current if any(other.stages for other in process.sessions) else None
    if not sessions[0].finished:
        process.make_current(sessions[0])
    error = None
    try:
        for session in sessions:
            session.stages += 1
            session.trained |= trains
        with signals.interrupt_stops_workers() if workers == "xla" else contextlib.nullcontext():
            yield
    except BaseException as caught:
        error = caught
        raise
    finally:
        for session in sessions:
            session.stages -= 1
            _end(session, workers, error)
        if outer is not None and not outer.finished:
            process.make_current(outer)


def _begin(session: Session, workers: str | None) -> None:
    if session.superseded:
        _take_up_again(session)
    if session.finished:
        return
    process.arm()
    if workers:
        session.seat = None  # an earlier stage ran in this process
    if session.owned:
        failures.clear(session.board)
        if workers:
            session.board.remove(*session.board.read_all("watch-"))
        if hooks := upstream.exit_hooks():
            hooks.exit_code = 0  # Lightning calls sys.exit(1) on Ctrl-C, and the script has caught that
    if session.link is not None:
        session.show_failures()
        session.flush()
        sharing.publish(session)
    elif workers and session.identity(wait=False) is None:
        if run := opening.users_run(session.init):
            session.open(adopt=run)
        else:
            opening.prepare(session)


def _take_up_again(session: Session) -> None:
    """For a run that was finished only because another logger began to train."""
    if session.handle is not None:
        kept = {name: value for name, value in session.init.items() if name not in options.BRANCHES}
        session.init = {**kept, "id": session.handle.id}
    session.board.remove("run", "told", "finished", "dead")
    session.handle, session.finished, session.superseded, session.known_from_birth = None, False, False, False
    process.add(session)


def _end(session: Session, workers: str | None, error: BaseException | None) -> None:
    if session.finished:
        return
    if workers:
        if session.open_if_created() is None and hosts.may_have_peers():
            session.outsider = True
        if session.link or session.outsider:
            session.journal = Journal()
        if error is not None and failures.is_failure(error):
            failures.post(session.board, None, error)
        models.upload(session, final=True)
    elif error is not None and not session.joined and not failures.found(session.board):
        session.leave(error)  # it failed before it became a core
    session.show_failures()


@contextlib.contextmanager
def in_core(sessions: Sequence[Session]) -> Iterator[None]:
    if not sessions[0].finished:
        process.make_current(sessions[0])
    error = None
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
                if not session.finished:
                    session.leave(error)


def take_seat(session: Session, core: Core) -> None:
    """A strategy has said which core this is. That settles who creates the run."""
    if cores.thread_core() is None:
        if core.world == 1 and session.outsider:  # a lone stage after a distributed one
            core = core._replace(ordinal=session.seat.ordinal if session.seat else 1)
        elif core.world == 1 and session.origin is not None and not session.origin.first:  # its own job after all
            while session.joined:  # or the job that it seemed part of would take its exit for a core's death
                failures.depart(session.board, session.joined.pop())
            session.origin = origin.Origin(origin.own_key(session.origin.number), session.origin.number, True)
            session.key, session.board, session.handle = session.origin.key, Board(session.origin.key), None
            session.awaited = False
            session.own()
        session.seat, session.outsider = core, core.ordinal != 0
    if session.writer() is None and session.finished and core.ordinal == 0:
        session.once("finished", "This logger's run has been finished, so it records nothing. Construct a new logger.")
