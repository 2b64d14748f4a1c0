"""The session for a logger that is being constructed."""

from typing import Any

from lightning_wandb_xla.job import construction, folder
from lightning_wandb_xla.job.construction import Construction
from lightning_wandb_xla.ranks import hosts
from lightning_wandb_xla.run import opening, options
from lightning_wandb_xla.run.stand_in import StandIn
from lightning_wandb_xla.session import process
from lightning_wandb_xla.session.plan import Features, Plan
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.state import Event
from lightning_wandb_xla.upstream import python, required, wandb_globals


def start(init: dict[str, Any], features: Features, eager: bool, run: Any = None) -> Session:
    """It is an existing one if the logger names a run that is open here. ``run`` is one that the user gave."""
    required.check()
    found = construction.find()
    if isinstance(run, StandIn):
        run, init = None, {"id": run.id}
    init = options.placed_in_sweep(init, getattr(wandb_globals.own_run(), "id", None))
    run = run or opening.users_run(init)
    name = run.id if run else options.named_id(init)
    with process.lock:
        session = next((one for one in process.sessions if one.key == found.key or _has_run(one, name)), None)
        is_new = session is None
        session = session or process.new_session(found.key, folder.path_for(found.key), Plan(init, features))
        if is_new or (session.key == found.key and found.is_first):  # a sibling thread may have come before the writer
            session.constructed(found, Plan(init, features))
        elif found.is_first:
            session.shared(features)
        process.update(session)
    if not process.is_in_stage():
        process.set_aside_idle(keep=[session])
    if session.key == found.key:
        _begin(session, found, eager, run)
    process.offer_as_current(session)
    return session


def _has_run(session: Session, run_id: str | None) -> bool:
    its_own = session.state.handle.id if session.state.handle else options.named_id(session.plan.init)
    is_usable = (
        session.callers.construction is not None or session in process.received or session.connection is not None
    )
    return run_id is not None and run_id == its_own and is_usable and not session.state.is_over


def _begin(session: Session, found: Construction, eager: bool, run: Any) -> None:
    core = session.core()
    if found.is_first:
        session.apply(Event.CLAIMED)
        session.apply(Event.MAY_HAVE_PEERS if core is None and hosts.may_have_peers() else Event.WRITES)
    else:
        is_repeat = core is None and not python.in_child() and session.folder.exists()
        if is_repeat or (core is not None and core.world not in (1, None)):
            session.apply(Event.OTHER_WRITES)
        elif core is None:
            session.apply(Event.MAY_HAVE_PEERS)
        if core is not None and python.in_child():
            session.folder.create()
        if eager:
            session.directory.expect(core)
    try:
        if run is not None and (core is None or core.ordinal == 0):
            session.open(adopt=run)
        elif eager and (core is not None or (found.is_first and not hosts.may_have_peers() and not python.in_child())):
            session.writer()
        elif eager and found.is_first and hosts.may_be_pod():
            session.prepare()
    except BaseException:
        session.let_go()
        raise
    if session.connection is not None and core is None:
        session.apply(Event.OPENED_BEFORE_LAUNCH)
