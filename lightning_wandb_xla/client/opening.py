"""Creates a run, or attaches to one."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

import wandb

from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.run import options
from lightning_wandb_xla.upstream import wandb_config, wandb_globals, wandb_run, wandb_service
from lightning_wandb_xla.upstream.lightning_metrics import step_key

_LOGIN = (
    "W&B has no API key here, and cannot ask for one. Run `wandb login` or set WANDB_API_KEY before the logger is"
    " constructed, or pass offline=True."
)
#: The arguments that a host's companion run has from the main run.
SHARED_WITH_COMPANION = ("dir", "mode", "settings", "tags")
#: Trials on threads would each put back what another had swapped in for its ``wandb.init``.
_creating = threading.RLock()


def _after_fork() -> None:
    global _creating
    _creating = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def users_run(init: dict[str, Any]) -> wandb_run.Run:
    """The run that the user started with ``wandb.init()``, unless the logger names another."""
    run = wandb_globals.own_run()
    if run is None or wandb_run.is_finished(run):
        return None
    return run if "id" not in init or options.named_id(init) == run.id else None


def log_in(init: dict[str, Any]) -> dict[str, Any]:
    """Ask for the key now, where a prompt can be answered. Returns the arguments, with the mode that was chosen."""
    if options.mode(init) not in ("online", "shared"):
        return init
    before = wandb_service.settings().mode
    with _naming_the_cure():
        wandb_service.login(options.setting(init, "base_url"), options.setting(init, "api_key"))
    return init if (mode := wandb_service.settings().mode) == before else {**init, "mode": mode}


def create(init: dict[str, Any], service: str | None, axis: bool) -> wandb_run.Run:
    """Return what ``wandb.init`` gives, which may be a mock. With ``axis``, plot against Lightning's step."""
    if service:
        with contextlib.suppress(OSError):  # wandb then starts one of its own
            wandb_service.connect(service)
    if "dir" in init and options.mode(init) != "disabled":
        with contextlib.suppress(OSError):  # wandb then says so, and takes a temporary folder
            os.makedirs(init["dir"], exist_ok=True)  # or it warns of a missing git root
    full = options.completed(init)
    if "config" in full:  # wandb would make text of the script's objects, and write that to its log
        full["config"] = credentials.hide_in(wandb_config.as_stored(full["config"]))
    sweep = wandb_service.outside_the_sweep() if options.BESIDE_TRIAL in init else contextlib.nullcontext()
    own = wandb_globals.left_alone(sets_globals=options.mode(init) == "disabled")
    with _creating, own, _naming_the_cure(), _command_line_without_keys(), sweep:
        run = wandb.init(**full)
    if not wandb_run.is_real(run):
        return run
    wandb_run.stop_console(run)  # only the current run gets it
    if run.settings.sync_tensorboard:
        run.define_metric("*", step_metric="global_step")
    elif axis:
        run.define_metric(step_key())
        run.define_metric("*", step_metric=step_key(), step_sync=True)
    return run


def create_companion(
    main: Handle, host: int, init: dict[str, Any], service: str | None, job_type: str
) -> wandb_run.Run:
    """Create the run of a host that cannot reach the main one."""
    shared = {name: init[name] for name in SHARED_WITH_COMPANION if name in init}
    names = {"id": f"{main.id}-host{host}", "name": f"{main.name or main.id}-host{host}"}
    where = {"project": main.project, "entity": main.entity, "group": main.group or main.id}
    beside = {options.BESIDE_TRIAL: True} if "WANDB_SWEEP_ID" in os.environ else {}
    return create({**shared, **names, **where, **beside, "job_type": job_type}, service, axis=True)


def attach(handle: Handle, details: Details | None, init: dict[str, Any]) -> wandb_run.Run:
    """Attach to the run, or return None if it is disabled. Raises ``ConnectionError`` if it cannot be reached."""
    if handle.service is None:
        return None
    config, locked = (details.config, details.locked) if details else ({}, [])
    try:
        wandb_service.connect(handle.service)
        with wandb_globals.left_alone(sets_globals=True):
            run = wandb_run.attach(handle.id, handle.dir, config, locked, handle.tensorboard)
    except (OSError, wandb.errors.Error) as error:
        raise ConnectionError(str(error)) from error
    # Artifacts are checked with the server from this process, which so needs the creator's address and key.
    given = credentials.given_settings(init)
    wandb_run.use_settings(
        run, {name: given[name] for name in given.keys() & {"base_url", *credentials.remember(init)}}
    )
    return run


@contextlib.contextmanager
def _naming_the_cure() -> Iterator[None]:
    try:
        yield
    except wandb.errors.UsageError as error:
        if re.search("no api.key|api.key not configured", str(error), re.IGNORECASE):
            raise wandb.errors.UsageError(f"{_LOGIN} ({error})") from None
        raise


@contextlib.contextmanager
def _command_line_without_keys() -> Iterator[None]:
    """Hide keys in ``sys.argv``, which wandb stores. Under LightningCLI it may hold the logger's settings."""
    given = sys.argv
    sys.argv = credentials.hide_in(given)
    try:
        yield
    finally:
        sys.argv = given
