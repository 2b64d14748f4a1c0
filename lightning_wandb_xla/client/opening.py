"""Creates a run, or attaches to one."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import wandb

from lightning_wandb_xla.client import arguments, config, service
from lightning_wandb_xla.client import globals as wandb_globals
from lightning_wandb_xla.client import run as wandb_run
from lightning_wandb_xla.client.arguments import InitArguments
from lightning_wandb_xla.client.rows import STEP_KEY
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.job.run_info import RunInfo, RunMetadata
from lightning_wandb_xla.util import redact, threads
from lightning_wandb_xla.util.patch import Patches

_LOGIN = (
    "W&B has no API key here, and cannot ask for one. Run `wandb login` or set WANDB_API_KEY before the logger is"
    " constructed, or pass offline=True."
)
#: The arguments that another host's own run has from the main run.
SHARED_WITH_HOST_RUN = ("dir", "mode", "settings", "tags")
#: To open a run swaps wandb's process-wide state for a moment, so threads take turns.
_opening = threads.new_lock()
#: In force while a process attaches.
patches = Patches()


def describe(run: Run) -> RunInfo:
    settings = run.settings
    return RunInfo(
        id=run.id,
        name=run.name,
        project=run.project,
        entity=run.entity or None,
        group=run.group or None,
        url=redact.hide_in(settings.run_url) if settings.mode == "online" else None,
        dir=run.dir,
        service=None if run.disabled else service.address(),
        tensorboard=bool(settings.sync_tensorboard),
        console=settings.console,
    )


def users_run(init: InitArguments) -> Run | None:
    """Return the run that the script has started with ``wandb.init()``, unless the logger names another."""
    run = wandb_globals.own_run()
    if run is None or wandb_run.is_finished(run) or ("id" in init and arguments.named_id(init) != run.id):
        return None
    return run


def log_in(init: InitArguments) -> InitArguments:
    """Ask for the key now, where a prompt can be answered. Return the arguments, with the mode that was chosen."""
    if not arguments.is_online(init):
        return init
    before, settings = service.settings().mode, arguments.given_settings(init)
    with _naming_the_cure():
        service.login(settings.get("base_url"), settings.get("api_key"))
    if service.settings().mode == before:
        return init
    return {**init, "mode": service.settings().mode}


def create(init: InitArguments, address: str | None, axis: bool) -> Run:
    """Return what ``wandb.init`` gives, which may be a mock.

    It is created in the service at ``address`` if that answers. With ``axis``, it plots against Lightning's step.
    """
    if "dir" in init and arguments.mode(init) != "disabled":
        with contextlib.suppress(OSError):  # wandb then says so, and takes a temporary folder
            os.makedirs(init["dir"], exist_ok=True)  # or it warns of a missing git root
    sweep = service.outside_the_sweep() if arguments.BESIDE_TRIAL in init else contextlib.nullcontext()
    with _opening:
        _connect_if_possible(address)
        with wandb_globals.without_setting_globals(), _naming_the_cure(), _command_line_without_keys(), sweep:
            run = wandb.init(**arguments.complete(init))
    if not wandb_run.is_real(run):
        return run
    arguments.remember_secrets(init)  # wandb may have asked for the key just now
    wandb_run.stop_console(run)  # only the current run gets it
    if run.settings.sync_tensorboard:
        run.define_metric("*", step_metric="global_step")
    elif axis:
        run.define_metric(STEP_KEY)
        run.define_metric("*", step_metric=STEP_KEY, step_sync=True)
    return run


def host_run_arguments(main: RunInfo, host: int, init: InitArguments, job_type: str) -> InitArguments:
    """Return the arguments for the run of a host that cannot reach the main one."""
    own = {name: init[name] for name in SHARED_WITH_HOST_RUN if name in init}
    own |= {"id": f"{main.id}-host{host}", "name": f"{main.name or main.id}-host{host}", "job_type": job_type}
    own |= {"project": main.project, "entity": main.entity, "group": main.group or main.id}
    if "WANDB_SWEEP_ID" in os.environ:
        own[arguments.BESIDE_TRIAL] = True
    return own


def attach(info: RunInfo, metadata: RunMetadata | None, init: InitArguments) -> Run | None:
    """Attach to the run, or return None if it is disabled. Raise ``ConnectionError`` if it cannot be reached."""
    if info.service is None:
        return None
    try:
        with _opening, wandb_globals.without_setting_globals(), patches.applied():
            service.connect(info.service)
            run = wandb._attach(info.id)  # type: ignore[attr-defined]
    except (OSError, wandb.errors.Error) as error:
        raise ConnectionError(str(error)) from error
    # The rest is what wandb leaves out. Without the creator's folder, media would go under the worker's cwd, and never
    # be uploaded. Artifacts are checked with the server from this process, which so needs the address and the key.
    given = arguments.given_settings(init)
    needed = given.keys() & {"base_url", *arguments.remember_secrets(init)}
    run._settings.update_from_dict({"x_files_dir": info.dir} | {name: given[name] for name in needed})
    if metadata is not None:
        config.fill(run.config, metadata.config, metadata.locked)
    if info.tensorboard and not wandb.patched["tensorboard"]:
        importlib.import_module("wandb.integration.tensorboard").patch()
    return run


@patches.wrap("wandb", "sdk.wandb_run:Run._set_run_obj", why="Attaching to a resumed run brings its old summary back.")
def _set_run_obj(original: Callable[..., None], run: Run, record: Any) -> None:
    if wandb_globals.is_opening():
        record.ClearField("summary")
    original(run, record)


def open_api(info: RunInfo | None, init: InitArguments, address: str | None) -> "wandb.Api":
    """Return a client for the run's server and project, for a rank that does not attach."""
    with _opening:  # or wandb would start another service, and a sibling thread could no longer attach to the run
        _connect_if_possible(address)
    settings = arguments.given_settings(init)
    where = {name: getattr(info, name, init.get(name)) for name in ("entity", "project")}
    where["base_url"] = settings.get("base_url")
    return wandb.Api({name: value for name, value in where.items() if value}, api_key=settings.get("api_key"))


def _connect_if_possible(address: str | None) -> None:
    if address:
        with contextlib.suppress(OSError):  # wandb then starts a service of its own
            service.connect(address)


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
    sys.argv = redact.hide_in(given)
    try:
        yield
    finally:
        sys.argv = given
