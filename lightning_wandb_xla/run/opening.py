"""Creates a run, attaches to it, or adopts the user's."""

import contextlib
import os
import secrets
from typing import TYPE_CHECKING, Any

import wandb

from lightning_wandb_xla.ranks import hosts
from lightning_wandb_xla.run import failures, options, process, sharing
from lightning_wandb_xla.run.handle import Handle
from lightning_wandb_xla.run.link import Link
from lightning_wandb_xla.run.rows import STEP
from lightning_wandb_xla.run.standin import Journal
from lightning_wandb_xla.upstream import wandb as upstream

if TYPE_CHECKING:
    from lightning_wandb_xla.run.session import Session


def users_run(init: dict[str, Any]) -> upstream.Run:
    """The run that the user started with ``wandb.init()``, unless the logger names another."""
    run = upstream.global_run()
    return run if run is not None and init.get("id", run.id) == run.id else None


def prepare(session: "Session") -> None:
    """In a launcher that leaves creation to the writer: log in, and start the service that will outlive the writer."""
    if not hosts.has_nonzero_rank():
        options.check_login(session.init)
    if options.mode(session.init) != "disabled":
        session.service = upstream.start_service()
        process.arm()


def open_run(session: "Session", adopt: upstream.Run) -> Journal | None:
    """Set ``session.link``. Returns the writes to replay if the run is new to the job."""
    handle = session.identity(wait=False)
    new = handle is None
    if handle is None:
        adopt = adopt or users_run(session.init)
        run = adopt or _create(session)
        handle = Handle.of(run)
        if adopt:
            session.adopted = True
            session.own()
            session.journal.config = {**session.init.get("config", {}), **session.journal.config}
    elif session.board.has("finished"):
        session.finished = True
        return None
    else:
        run = _attach(session, handle)
    session.handle = handle
    session.link = link = Link(run, handle, session.board, session.tick)
    if run is not None:
        upstream.intercept(run, session, link.mark_dead)
    if new:
        sharing.publish(session)
    return session.journal if new else None


def _create(session: "Session") -> upstream.Run:
    init = options.completed(session.init)
    if session.per_core and hosts.may_span_hosts(session.core()) and not os.environ.get("WANDB_RUN_GROUP"):
        init["id"] = init.get("id") or options.named_id(init) or secrets.token_hex(4)
        init.setdefault("group", init["id"])
    options.check_login(init)
    if session.service:
        os.environ["WANDB_SERVICE"] = session.service
    if "WANDB_SERVICE" not in os.environ:
        session.own()  # the service that wandb starts now will die with this process
    if "dir" in init and init["mode"] != "disabled":
        with contextlib.suppress(OSError):  # wandb then says so, and takes a temporary folder
            os.makedirs(init["dir"], exist_ok=True)  # or it warns of a missing git root
    theirs = upstream.global_run()
    run = wandb.init(**init)
    upstream.restore_global_run(theirs)  # disabled mode sets it
    upstream.stop_console(run)  # only the current run gets it
    if run.resumed and failures.TAG in (run.tags or ()):
        failures.show(run, [])
    if run.settings.sync_tensorboard:
        run.define_metric("*", step_metric="global_step")
    elif session.axis:
        run.define_metric(STEP)
        run.define_metric("*", step_metric=STEP, step_sync=True)
    return run


def _attach(session: "Session", handle: Handle) -> upstream.Run:
    if handle.service is None or session.board.has("dead"):
        return None
    theirs = upstream.global_run()
    try:
        if not upstream.service_answers(handle.service):
            raise ConnectionError("nothing answers at the address of its wandb service")
        run = upstream.attach(handle.id, handle.service, handle.dir, handle.config, handle.locked, handle.tensorboard)
    except (OSError, wandb.errors.UsageError) as error:
        raise RuntimeError(
            f"Cannot reach W&B run {handle.id}: {error}. The process that constructed this logger has ended, or is on"
            f" another host. Construct a logger here instead; pass id={handle.id!r} to continue that run."
        ) from error
    upstream.restore_global_run(theirs)
    return run
