"""Gives a logger its session as it is constructed, and keeps the process in line with each session's state."""

import weakref
from typing import Any

from lightning_wandb_xla.job import construction, credentials, folder, signals
from lightning_wandb_xla.job.construction import Construction
from lightning_wandb_xla.ranks import hosts
from lightning_wandb_xla.run import opening, options
from lightning_wandb_xla.run.plan import Plan
from lightning_wandb_xla.run.stand_in import StandIn
from lightning_wandb_xla.session import closer, current, exits, opener, stages
from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.source import RunSource
from lightning_wandb_xla.session.state import Event, Phase
from lightning_wandb_xla.upstream import patching, python, required, wandb_globals


def new_context(key: str, path: str, plan: Plan) -> Context:
    context = Context(key, path, plan, RunSource, on_change)
    registry.known.add(context)
    weakref.finalize(context, patching.undo, patching.Scope.LOGGER, lambda: any(registry.known))
    return context


def on_change(context: Context) -> None:
    """Install what this process needs while it has a run, and take it away again with the last."""
    with registry.lock:
        registry.update(context)
        is_active = context in registry.active
        context.watches.listen(is_active and not context.state.is_over)
        if is_active:
            credentials.offer_to_workers(context.key, context.plan.init)
            exits.arm()
        else:
            credentials.withdraw(context.key)
        current.follow()
        if not registry.active:
            signals.uninstall()
            patching.undo(patching.Scope.RUN)


def start(plan: Plan, eager: bool, run: Any = None, log_in: bool = False) -> Session:
    """Return a new logger's session. It is an existing one if the logger names a run that is open here.

    ``run`` is one that the script gave. With ``log_in``, a launcher logs in now even if it creates no run.
    """
    required.check()
    found = construction.find()
    is_given, stand_in = run is not None, getattr(run, "stand_in", run)  # a run that is set aside has one
    if isinstance(stand_in, StandIn):
        for context in list(registry.known):
            if context.stand_in is stand_in and context.state.phase is Phase.SET_ASIDE:
                current.offer(context)
                return Session(context)
        plan, run = plan._replace(init={"id": run.id}), None
    plan = plan._replace(init=options.placed_in_sweep(plan.init, getattr(wandb_globals.own_run(), "id", None)))
    run = run or opening.users_run(plan.init)
    context = _find_or_add(found, plan, run.id if run else options.named_id(plan.init))
    if not registry.is_in_stage():
        stages.take_over(keep=[context])
    if context.key == found.key:
        _decide_who_writes(context, found, eager)
        _open_early(context, found, eager, run)
    if log_in and context.learn_handle() is None and context.core() is None:
        opener.prepare_for_worker(context)
    if is_given:
        context.mark_used()
    current.offer(context)
    return Session(context)


def _find_or_add(found: Construction, plan: Plan, run_id: str | None) -> Context:
    with registry.lock:
        context = next((one for one in registry.active if one.key == found.key or _has_run(one, run_id)), None)
        is_new = context is None
        context = context or new_context(found.key, folder.path_for(found.key), plan)
        if is_new or (context.key == found.key and found.is_first):  # a sibling thread may have come before the writer
            context.set_plan(plan)
            context.construction = found
            context.directory.set_logger_index(found.number)
            context.ledger.stage = context.directory.name_in_store  # until a stage has the ranks agree on a name
        elif found.is_first:
            context.set_plan(context.plan._replace(options=plan.options))
        on_change(context)
    return context


def _has_run(context: Context, run_id: str | None) -> bool:
    its_own = context.state.handle.id if context.state.handle else options.named_id(context.plan.init)
    is_usable = context.construction is not None or context in registry.received or context.connection is not None
    return run_id is not None and run_id == its_own and is_usable and not context.state.is_over


def _decide_who_writes(context: Context, found: Construction, eager: bool) -> None:
    core = context.core()
    if found.is_first:
        context.apply(Event.CLAIMED)
        context.apply(Event.MAY_HAVE_PEERS if core is None and hosts.may_have_peers() else Event.WRITES)
        return
    repeats_the_script = core is None and not python.in_child() and context.folder.exists()
    if repeats_the_script or (core is not None and core.world not in (1, None)):
        context.apply(Event.OTHER_WRITES)
    elif core is None:
        context.apply(Event.MAY_HAVE_PEERS)
    if core is not None and python.in_child():
        context.folder.create()
    if eager:
        context.directory.expect(core)


def _open_early(context: Context, found: Construction, eager: bool, run: Any) -> None:
    core = context.core()
    is_only_launcher = core is None and found.is_first and not hosts.may_have_peers() and not python.in_child()
    try:
        if run is not None and (core is None or core.ordinal == 0):
            opener.open_run(context, adopt=run)
        elif eager and (core is not None or is_only_launcher):
            opener.open_for_writer(context)
        elif eager and found.is_first and hosts.may_be_pod():
            opener.prepare_for_worker(context)
    except BaseException:
        closer.detach(context)
        raise
    if context.connection is not None and core is None:
        context.apply(Event.OPENED_BEFORE_LAUNCH)
