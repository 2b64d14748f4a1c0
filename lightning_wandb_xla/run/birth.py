"""How a session comes to be in a process: a logger is constructed there, or is pickled to it."""

from typing import TYPE_CHECKING, Any, TypeVar

from lightning_wandb_xla.ranks import hosts
from lightning_wandb_xla.run import opening, options, origin, process, sharing
from lightning_wandb_xla.run.handle import Handle
from lightning_wandb_xla.run.standin import StandIn
from lightning_wandb_xla.upstream import python

if TYPE_CHECKING:
    from lightning_wandb_xla.run.session import Session

S = TypeVar("S", bound="Session")


def start(cls: type[S], init: dict[str, Any], eager: bool, run: Any = None, **attributes: Any) -> S:
    """The session for a new logger. It is an existing one if the logger names a run that is open here."""
    source = origin.find()
    if isinstance(run, StandIn):
        run, init = None, {"id": run.id}
    run = run or opening.users_run(init)
    name = run.id if run else options.named_id(init)
    with process.lock:
        session: Any = next((one for one in process.sessions if one.key == source.key or _has_run(one, name)), None)
        fresh = session is None
        if fresh:
            session = cls(source.key, init)
            session.origin = source
            process.add(session)
        elif session.key == source.key and source.first:  # a sibling thread was here before the writer
            session.init, session.origin = init, source
        if fresh or source.first:
            vars(session).update(attributes)
    if fresh or session.key == source.key:
        _begin(session, source, eager, run)
    if not any(other.stages for other in process.sessions):
        process.make_current(session)
    return session


def _has_run(session: "Session", run_id: str | None) -> bool:
    its_own = session.handle.id if session.handle else options.named_id(session.init)
    return run_id is not None and run_id == its_own and (session.origin is not None or session.arrived)


def _begin(session: "Session", source: origin.Origin, eager: bool, run: Any) -> None:
    core = session.core()
    if source.first or python.in_child() and core is not None:
        session.board.create()
    if source.first:
        session.own()
        session.outsider = False
    else:
        repeated = core is None and not python.in_child() and session.board.has()
        session.outsider = repeated or (core is not None and core.world not in (1, None))
        if eager:
            sharing.expect(session)
    session.undecided = core is None and (not source.first or hosts.may_have_peers())
    try:
        if run is not None and (core is None or core.ordinal == 0):
            session.open(adopt=run)
        elif eager and (core is not None or not (session.undecided or python.in_child())):
            session.writer()
        elif eager and source.first and hosts.may_be_pod():
            opening.prepare(session)
    except BaseException:
        session.finished = True
        process.remove(session)
        raise
    session.known_from_birth = session.link is not None and core is None


def arrive(cls: type[S], key: str, init: dict[str, Any], handle: Handle | None, state: dict[str, Any]) -> S:
    """What unpickling a session calls."""
    with process.lock:
        session: Any = next((one for one in process.sessions if one.key == key), None)
        if session is not None and session.owned:  # a copy within the launcher
            return session
        if session is None:
            session = cls(key, init)
        if session.link is None:
            vars(session).update(state, handle=handle, origin=None, undecided=False, arrived=True)
        if not session.finished:
            process.add(session)
            if python.in_child():
                process.make_current(session)
    process.expect_cores()
    return session
