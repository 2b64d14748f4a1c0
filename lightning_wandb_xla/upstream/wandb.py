"""Private names of wandb, and our patches to it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wandb
from wandb.integration import tensorboard as tensorboard_integration
from wandb.sdk import wandb_config, wandb_helper, wandb_init, wandb_login, wandb_setup
from wandb.sdk.data_types.utils import history_dict_to_json
from wandb.sdk.lib import config_util, console_capture, import_hooks, module
from wandb.sdk.lib.service import service_token

from lightning_wandb_xla.upstream import background
from lightning_wandb_xla.upstream.patching import patch

Run = Any  # half of what we call on a run is private, and so untyped

_GLOBALS = (
    *("run", "config", "summary", "log", "save", "use_artifact", "log_artifact", "define_metric", "alert"),
    *("mark_preempting", "log_model", "use_model", "link_model", "watch", "unwatch"),
)
_inherited: list[object] = []


# The module's globals


def global_run() -> Run:
    """``wandb.run`` as wandb set it, whatever ``route_globals`` shows."""
    return vars(wandb)["run"]


def restore_global_run(run: Run) -> None:
    """Undo what attaching did to the globals."""
    if run is None:
        module.unset_globals()
    else:
        wandb_init._set_global_run(run)


def route_globals(route: Callable[[str, Any], Any]) -> None:
    """Answer ``wandb.log``, ``wandb.config`` and the like with ``route(name, wandb's own value)``.

    They are plain globals, but two PJRT threads of one process need different answers.
    """

    def routed(name: str) -> property:
        return property(
            lambda self: route(name, vars(self).get(name)), lambda self, value: vars(self).__setitem__(name, value)
        )

    wandb.__class__ = type("module", (ModuleType,), {name: routed(name) for name in _GLOBALS})


def around(name: str, replacement: Callable[..., Any]) -> None:
    patch("wandb", name, replacement, f"wandb.{name}() does not see the logger's run")


def disarm_after_fork() -> None:
    """Drop what a forked child inherited. Each piece would raise ``ForkedError``, or wait on a lock for ever."""
    _inherited.append(wandb_setup._singleton)  # collecting its sockets would take them from the parent's event loop too
    _cancel_teardown()
    wandb_setup._singleton = None
    wandb_setup._singleton_lock = threading.Lock()
    import_hooks._post_import_hooks_lock = threading.RLock()
    import_hooks.unregister_all_post_import_hooks()
    console_capture._module_rlock = threading.RLock()
    console_capture._is_writing = False
    console_capture._stdout_callbacks.clear()
    console_capture._stderr_callbacks.clear()
    module.unset_globals()


# The service


def ambient_mode() -> str:
    """The mode from ``wandb offline``, ``wandb.setup()`` or a login prompt, but not from a variable since removed."""
    setup: Any = wandb_setup.singleton()
    mode = setup.settings.mode
    return "online" if (setup._settings_environ or {}).get("WANDB_MODE") == mode else mode


def login(host: str | None) -> None:
    """Find a key or ask for one, as ``wandb.init`` does. ``wandb.login()`` does nothing after an offline run."""
    wandb_login._login(host=host, _silent=True)


def start_service() -> str:
    wandb_setup.singleton().ensure_service()
    return os.environ["WANDB_SERVICE"]


def sweep_config() -> dict[str, Any]:
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    return (config_util.dict_from_config_file(path) or {}) if path else {}


def _connection() -> Any:
    return getattr(wandb_setup._singleton, "_connection", None)


def _cancel_teardown() -> None:
    if cleanup := getattr(_connection(), "_cleanup", None):
        cleanup()


def service_answers(address: str) -> bool:
    token: Any = service_token.UnixServiceToken.from_env_string(address)
    if token is None:  # a TCP service; attaching will tell
        return True
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(token._path) == 0


def discard_service() -> None:
    """End our service without waiting for its uploads. wandb's own teardown would block or print a traceback."""
    if finalizer := getattr(_connection(), "_finalizer", None):
        finalizer._queue.put(None)  # stops its thread, as `close()` does, but with no wait for a stuck service
    if owned := getattr(_connection(), "_proc", None):
        owned._process.terminate()
        try:
            owned._process.wait(2)
        except subprocess.TimeoutExpired:
            owned._process.kill()
    _cancel_teardown()
    os.environ.pop("WANDB_SERVICE", None)
    wandb_setup._singleton = None


def exit_hooks() -> Any:
    """wandb's record of the script's ``exit_code``, or None. ``atexit`` has no other way to see ``sys.exit(3)``."""
    hooks = getattr(sys.exit, "__self__", None)
    return hooks if hasattr(hooks, "exit_code") else None


# A run


def attach(run_id: str, service: str, files: str, config: dict[str, Any], locked: list[str], tensorboard: bool) -> Run:
    """Attach, and add what wandb leaves out: the creator's folder, later config and the TensorBoard patch."""
    if _connection() is not None and os.environ.get("WANDB_SERVICE") != service:
        raise ConnectionError("this process is connected to another wandb service")
    os.environ["WANDB_SERVICE"] = service
    run: Run = wandb._attach(run_id)  # type: ignore[attr-defined]
    run._settings.x_files_dir = files  # else media goes under the worker's cwd, and is never uploaded
    _fill(run.config, config, locked)
    if tensorboard and not wandb.patched["tensorboard"]:
        tensorboard_integration.patch()
    return run


def _fill(config: Any, values: dict[str, Any], locked: list[str]) -> None:
    config._update(values, allow_val_change=True, ignore_locked=True)
    config.merge_locked({key: values[key] for key in locked}, user="sweep", _allow_val_change=True)


def detached_config(values: dict[str, Any], locked: list[str], changed: Callable[[dict[str, Any]], None]) -> Any:
    """A ``wandb.config`` that belongs to no run."""
    config: Any = wandb_config.Config()
    _fill(config, values, locked)
    config._set_artifact_callback(lambda key, value: value)
    config._set_callback(lambda key=None, val=None, data=None: changed({key: val} if data is None else data))
    return config


def parse_config(config: Any) -> dict[str, Any]:
    return dict(wandb_helper.parse_config(config or {}))


def config_of(run: Run) -> tuple[dict[str, Any], list[str]]:
    """The config as plain data, and the keys that a sweep has locked. ``run.config`` would attach in a forked child."""
    values = {key: value for key, value in dict(run._config._items).items() if key != "_wandb"}
    return json.loads(wandb.util.json_dumps_safer(values)), [key for key in run._config._locked if key in values]


def intercept(run: Run, session: Any, broken: Callable[[], None]) -> None:
    """Give ``log``, ``watch`` and every way of finishing to the session, and report a dead service instead of raising.

    Rows now wait in a queue, so whatever depends on them must wait too: the summary, metric definitions and the step.
    """
    run.log, run.watch, run.unwatch, run._finish = session.log, session.watch, session.unwatch, session.finish_run
    if run._interface is None:  # disabled mode
        run.finish = session.finish_run
        return
    publish, deliver = run._interface._publish, run._interface._deliver

    def publish_now(record: Any, **kwargs: Any) -> None:
        try:
            publish(record, **kwargs)
        except OSError:
            broken()

    def publish_in_order(record: Any, **kwargs: Any) -> None:
        if record.WhichOneof("record_type") in ("summary", "metric"):
            session.after_rows(lambda: publish_now(record, **kwargs))
        else:
            publish_now(record, **kwargs)

    def deliver_in_order(record: Any) -> Any:
        if record.request.WhichOneof("request_type") in ("get_summary", "history_step"):
            session.wait_for_rows()
        return deliver(record)

    run._interface._publish, run._interface._deliver = publish_in_order, deliver_in_order


def release(run: Run) -> None:
    """Give a run back to the user who started it."""
    for name in ("log", "watch", "unwatch", "_finish", "finish"):
        run.__dict__.pop(name, None)
    for name in ("_publish", "_deliver") if run._interface else ():
        run._interface.__dict__.pop(name, None)
    if global_run() is run:
        restore_global_run(run)


def forget(run: Run, service: str) -> None:
    """Let go of a run whose service has died, so that the next run starts a new one."""
    run._is_finished = True
    stop_console(run)
    run._unregister_telemetry_import_hooks(run.id)
    if global_run() is run:
        module.unset_globals()
    if os.environ.get("WANDB_SERVICE") == service:
        discard_service()


def log(run: Run, row: dict[str, Any], step: int | None, commit: bool | None) -> None:
    type(run).log(run, row, step, commit)


def finish(run: Run, exit_code: int | None) -> None:
    if run._interface is None:
        return type(run).finish(run)
    with _until_written([run]):  # older releases return just before their service writes the end of the file
        type(run)._finish(run, exit_code)


def close_files(runs: list[Run]) -> None:
    """Have the service write out runs that it could not finish. Older releases do not when they are terminated."""

    def close() -> None:
        for run in runs:
            with contextlib.suppress(Exception):  # a dead service has nothing left to write
                _connection().inform_finish(run.id)

    with _until_written(runs):
        background.start(close)  # a stuck service would block the call


@contextlib.contextmanager
def _until_written(runs: list[Run]) -> Iterator[None]:
    """After the block, wait up to a second for each run's file to grow."""
    sizes = {run._settings.sync_file: _size(run._settings.sync_file) for run in runs}
    yield
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline and any(_size(file) == size for file, size in sizes.items() if size is not None):
        time.sleep(0.005)


def _size(file: str) -> int | None:
    return os.path.getsize(file) if os.path.exists(file) else None


def to_json(run: Run, key: str, value: Any) -> dict[str, Any]:
    """The first half of ``run.log``: write media to the run's folder, and give what the row will hold."""
    row = history_dict_to_json(run, run._serialize_custom_charts({key: value}), run._local_step, ignore_copy_err=True)
    return {name: json.loads(wandb.util.json_dumps_safer_history(item)) for name, item in row.items()}


def acknowledge(run: Run, timeout: float) -> None:
    """Return once the service has all that was sent. ``run.status()`` does the same, with no timeout."""
    run._interface.deliver_request_run_status().wait_or(timeout=timeout)


def upload_progress(run: Run, timeout: float) -> object:
    """A value that changes as long as uploads get through."""
    answer = run._interface.deliver_poll_exit().wait_or(timeout=timeout).response.poll_exit_response
    working = [(op.desc, op.progress) for op in answer.operation_stats.operations if not op.error_status]
    return answer.pusher_stats.uploaded_bytes, working


def capture_console(run: Run, wanted: Callable[[], bool] | None = None) -> Callable[[], None]:
    """Send what this process prints to the run, and return how to stop. ``wanted`` picks the threads.

    wandb's own capture takes every thread's text, and drops a write that overlaps another thread's.
    """
    if wanted is None:
        run._console_start()
        return run._console_stop
    active = [True]

    def tee(name: str) -> None:
        stream = getattr(sys, name)
        original = stream.write

        def write(text: str) -> int:
            written = original(text)
            if active and os.getpid() == run._attach_pid and wanted():
                with contextlib.suppress(Exception):  # the user's print must not fail for our sake
                    run._console_raw_callback(name, text)
            return written

        stream.write = write

    tee("stdout")
    tee("stderr")
    return active.clear


def stop_console(run: Run) -> None:
    if run._interface is None:  # disabled mode
        return
    run._console_stop()
    run._out_redir = run._err_redir = None
