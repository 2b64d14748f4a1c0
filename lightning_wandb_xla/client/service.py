"""Private names of wandb's process-wide state: its settings, its login and its service."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import wandb

from lightning_wandb_xla.client import names
from lightning_wandb_xla.util.threads import never_freed

#: wandb's internals, which have no types that we could rely on.
sdk: Any = wandb.sdk  # type: ignore[attr-defined]
#: ``wandb.init``, even while a test has replaced that.
OWN_INIT = sdk.wandb_init.init
_VARIABLE = "WANDB_SERVICE"
_addresses: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def settings() -> "wandb.Settings":
    return sdk.wandb_setup.singleton().settings


def ambient_mode() -> str:
    """Return the mode of a run that names none. wandb reads ``WANDB_MODE`` once, and would miss a later change."""
    mode, variable = settings().mode, os.environ.get("WANDB_MODE")
    seen = sdk.wandb_setup.singleton()._settings_environ or {}
    if seen.get("WANDB_MODE") == variable:
        return mode
    return variable or "online"


@contextlib.contextmanager
def outside_the_sweep() -> Iterator[None]:
    """Hide the sweep from ``wandb.init``, which would ignore the id that it is given."""
    sweep, settings().sweep_id = settings().sweep_id, None
    try:
        yield
    finally:
        settings().sweep_id = sweep


def login(host: str | None, key: str | None) -> None:
    """Find a key or ask for one, as ``wandb.init`` does. ``wandb.login()`` does nothing after an offline run."""
    names.require("a login")
    sdk.wandb_login._login(host=host, key=key, update_api_key=key is None, _silent=True)


def setting_in_use(name: str) -> str:
    """Return a setting such as the key of a login, without setting wandb up. It is empty if there is none."""
    return getattr(getattr(sdk.wandb_setup._singleton, "_settings", None), name, None) or ""


def connection() -> Any:
    return getattr(sdk.wandb_setup._singleton, "_connection", None)


def is_ours() -> bool:
    """Whether this process started the service, which then ends with it."""
    return getattr(connection(), "_proc", None) is not None


def address() -> str | None:
    """Return the address of the service that this process is connected to.

    Scripts remove the variable that holds it.
    """
    if is_ours():
        return connection()._proc.token._as_env_string()
    return connection() and _addresses.setdefault(connection(), os.environ.get(_VARIABLE, ""))


def start() -> str | None:
    sdk.wandb_setup.singleton().ensure_service()
    return address()


def connect(wanted: str) -> None:
    """Have wandb use this service from now on. Raises ``ConnectionError`` at once where wandb would take 10 s."""
    if connection() is None:
        names.require("workers")
        token = sdk.lib.service.service_token.UnixServiceToken.from_env_string(wanted)
        if token is not None:  # else it is a TCP service, and connecting will tell
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(1)
                if probe.connect_ex(token._path):
                    raise ConnectionError("nothing answers at the address of its wandb service")
        os.environ[_VARIABLE] = wanted
        start()
    if address() != wanted:
        raise ConnectionError("this process is connected to another wandb service")


def open_runs() -> list["wandb.Run"]:
    """Return the runs that this process has created and not finished, whoever asked for them."""
    return list(getattr(sdk.wandb_setup._singleton, "_active_runs", ()))


def forget_run(run: "wandb.Run") -> None:
    if run in open_runs():
        sdk.wandb_setup._singleton.remove_active_run(run)


@contextlib.contextmanager
def hiding(runs: list["wandb.Run"]) -> Iterator[None]:
    """Keep ``wandb.init`` from handing out these runs, or finishing them."""
    hidden = [run for run in open_runs() if run in runs]
    for run in hidden:
        forget_run(run)
    try:
        yield
    finally:
        for run in hidden:
            if not run._is_finished:
                sdk.wandb_setup.singleton().add_active_run(run)


def discard() -> None:
    """End our service without waiting for its uploads. wandb's own teardown would block or print a traceback."""
    finalizer = getattr(connection(), "_finalizer", None)
    if finalizer:
        finalizer._queue.put(None)  # stops its thread, as `close()` does, but with no wait for a stuck service
    if is_ours():
        process = connection()._proc._process
        process.terminate()
        try:
            process.wait(2)
        except subprocess.TimeoutExpired:
            process.kill()
    _cancel_teardown()
    os.environ.pop(_VARIABLE, None)
    sdk.wandb_setup._singleton = None


def _cancel_teardown() -> None:
    cleanup = getattr(connection(), "_cleanup", None)
    if cleanup:
        cleanup()


def disarm_after_fork() -> None:
    """Drop what a forked child inherited. Each piece would raise ``ForkedError``, or wait on a lock for ever."""
    setup, hooks, console = sdk.wandb_setup, sdk.lib.import_hooks, sdk.lib.console_capture
    never_freed.append(setup._singleton)  # collecting its sockets would take them from the parent's event loop too
    _cancel_teardown()
    setup._singleton = None
    setup._singleton_lock = threading.Lock()
    hooks._post_import_hooks_lock = threading.RLock()
    hooks.unregister_all_post_import_hooks()
    console._module_rlock = threading.RLock()
    console._is_writing = False
    console._stdout_callbacks.clear()
    console._stderr_callbacks.clear()
    sdk.lib.module.unset_globals()


def script_exit_code() -> int:
    """Return what the script gave to ``sys.exit``, which wandb records. ``atexit`` has no other way to see it."""
    return getattr(getattr(sys.exit, "__self__", None), "exit_code", 0)


def forget_exit_code() -> None:
    if script_exit_code():
        sys.exit.__self__.exit_code = 0  # type: ignore[attr-defined]
