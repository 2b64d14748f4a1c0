"""Private names of wandb's process-wide state: its settings, its login and its service."""

import contextlib
import functools
import os
import pkgutil
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import wandb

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
    require_names("a login")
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
        require_names("workers")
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


# The private names that we cannot do without. They are checked as a job is set up, and not in mid-run.

TESTED = "0.28.2 to 0.32"
#: For each set-up, the modules and classes below ``wandb.sdk`` and their names. An instance's attribute counts too.
NAMES = {
    "every job": {
        "wandb_run:Run": """
            _finish _console_start _console_stop _serialize_custom_charts _unregister_telemetry_import_hooks
            _config_callback _settings _config _interface _local_step _is_finished _out_redir _err_redir
        """,
        "wandb_config:Config": """
            _update _set_callback _set_artifact_callback merge_locked _sanitize_dict _items _locked
        """,
        "wandb_settings:Settings": "_offline",
        "wandb_helper": "parse_config",
        "wandb_setup": "singleton _singleton",
        "wandb_setup:_WandbSetup": "ensure_service _settings _settings_environ _connection _active_runs",
        "data_types.utils": "history_dict_to_json",
        "interface.interface_sock:InterfaceSock": """
            _publish _deliver deliver_request_run_status deliver_poll_exit _make_run _publish_run
        """,
        "lib.module": "set_global unset_globals",
        "lib.service.service_connection:ServiceConnection": "inform_finish _proc _cleanup _finalizer",
        "lib.service.service_finalizer:ServiceFinalizer": "_queue",
        "lib.service.service_process:ServiceProcess": "_process",
        "lib.service.service_token:ServiceToken": "_as_env_string",
    },
    "workers": {
        "wandb_init": "_attach",
        "wandb_run:Run": "_console_raw_callback",
        "wandb_setup": "_singleton_lock",
        "lib.console_capture": "_module_rlock _is_writing _stdout_callbacks _stderr_callbacks",
        "lib.import_hooks": "_post_import_hooks_lock unregister_all_post_import_hooks",
        "lib.service.service_token:UnixServiceToken": "from_env_string _path",
    },
    "a login": {"wandb_login": "_login"},
    "a sweep": {"lib.config_util": "dict_from_config_file"},
}


@functools.cache
def require_names(setup: str) -> None:
    """Raise an ``ImportError`` for the first name that this set-up needs and wandb does not have."""
    for path, names in NAMES[setup].items():
        for name in names.split():
            if not _has(f"wandb.sdk.{path}", name):
                raise ImportError(
                    f"For {setup}, lightning_wandb_xla needs {name} of wandb.sdk.{path}, which wandb"
                    f" {metadata.version('wandb')} does not have. It is tested with wandb {TESTED}. Install one of"
                    " those, or upgrade lightning_wandb_xla."
                )


def _has(path: str, name: str) -> bool:
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    methods = vars(owner).values() if isinstance(owner, type) else ()
    return hasattr(owner, name) or any(name in one.__code__.co_names for one in methods if hasattr(one, "__code__"))
