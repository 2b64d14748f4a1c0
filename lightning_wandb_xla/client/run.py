"""Private names of a wandb run, and how we come between the script, the run and wandb's service."""

import contextlib
import copyreg
import functools
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import wandb
from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

from lightning_wandb_xla.client import config, service
from lightning_wandb_xla.client import globals as wandb_globals
from lightning_wandb_xla.client.rows import Values
from lightning_wandb_xla.client.service import sdk
from lightning_wandb_xla.job.run_info import RunMetadata
from lightning_wandb_xla.util import redact, threads
from lightning_wandb_xla.util.patch import Override
from lightning_wandb_xla.util.threads import T

Run = wandb.Run
Table = wandb.Table
#: An attribute of a run that a logger manages, which holds what takes its calls.
_MANAGER = "_lightning_wandb_xla"


def is_real(run: object) -> bool:
    """Whether it is a run of wandb's. ``isinstance`` would pass a mock with a spec."""
    return issubclass(type(run), Run)


def _wandbs_class(run: Run) -> Any:
    """Return the class that the run had before ``manage``."""
    return getattr(run, "_wandbs_class", type(run))


def is_finished(run: Run) -> bool:
    return getattr(run, "_is_finished", False) is True


def server_of(run: Run) -> str | None:
    return None if run._settings._offline else run._settings.base_url


def metadata(run: Run) -> RunMetadata:
    """Return the config and the labels. The public properties would attach in a forked child."""
    settings = run._settings
    return RunMetadata(
        *config.contents(run._config), settings.run_name, list(settings.run_tags or ()), settings.run_notes
    )


def log(run: Run, row: Values, step: int | None, commit: bool | None) -> None:
    """Call wandb's own ``log``, on the sender's thread."""
    _thread.is_blocking = True
    _wandbs_class(run).log(run, row, step, commit)


def current_step(run: Run) -> int:
    """Ask the service for the step of the next row, on the sender's thread."""
    _thread.is_blocking = True
    return run.step


def remove_from_summary(run: Any, keys: Iterable[str]) -> None:
    """Do it in one message, where ``del run.summary[key]`` takes one for each."""
    run._interface._publish(Record(summary={"remove": [{"key": key} for key in keys]}))


def serialize(run: Run, key: str, value: object) -> Values:
    """Do the first half of ``run.log``: write media to the run's folder, and return what the row will hold."""
    convert = sdk.data_types.utils.history_dict_to_json
    row = convert(run, run._serialize_custom_charts({key: value}), run._local_step, ignore_copy_err=True)
    return {name: json.loads(wandb.util.json_dumps_safer_history(item)) for name, item in row.items()}


# The run that the script gets


def manage(run: Any, manager: object) -> None:
    """Swap the run's class for a subclass that gives ``log``, ``watch``, ``unwatch`` and ``finish`` to ``manager``.

    A row must keep its place among the logger's, wandb's hooks would run graphs on one core alone, and a worker that
    finished the run would hang the main process.
    """
    is_disabled = run._interface is None
    if is_disabled:
        for name in ("log", "watch", "unwatch", "finish"):  # in an older release it has its own
            vars(run).pop(name, None)
    vars(run)[_MANAGER] = manager
    base = _wandbs_class(run)
    object.__setattr__(run, "__class__", _managed(base, is_disabled))
    config.make_picklable(run.config, run.id)


def release(run: Any) -> None:
    """Undo ``manage``, for a run that stays open."""
    vars(run).pop(_MANAGER, None)
    object.__setattr__(run, "__class__", run._wandbs_class)


@functools.cache
def _managed(base: type[Run], is_disabled: bool) -> type:
    def redirect(name: str, *parameters: str) -> Callable[..., object]:
        @functools.wraps(getattr(base, name))
        def method(run: Run, *args: object, **kwargs: object) -> object:
            is_known = not parameters or (len(args) <= len(parameters) and kwargs.keys() <= set(parameters))
            if _MANAGER in vars(run) and is_known:
                return getattr(vars(run)[_MANAGER], name.lstrip("_"))(*args, **kwargs)
            return getattr(base, name)(run, *args, **kwargs)  # a later release may have further arguments

        return method

    def reduce(run: Run, protocol: int) -> tuple[object, ...]:
        return copyreg._reconstructor, (base, object, None), base.__getstate__(run)  # type: ignore[attr-defined]

    finish = "finish" if is_disabled else "_finish"  # every way of finishing a real run goes through that
    methods = {
        "log": redirect("log", "data", "step", "commit"),
        "watch": redirect("watch"),
        "unwatch": redirect("unwatch"),
        finish: redirect(finish, "exit_code", "quiet"),
    }
    return type(base.__name__, (base,), {**methods, "__reduce_ex__": reduce, "_wandbs_class": base})


# What passes between a run and the service


class _Thread(threading.local):
    #: Whether wandb's calls go straight to the service, and so may wait for it.
    is_blocking = False


_thread = _Thread()


def start_blocking(work: Callable[[], T]) -> Future[T]:
    """Do ``work`` in a new thread, whose calls of wandb neither queue behind the rows nor have a deadline."""

    def task() -> T:
        _thread.is_blocking = True
        return work()

    return threads.start_task(task)


def intercept_messages(
    run: Any,
    publish: Callable[[Callable[..., None], str, bool], None],
    deliver: Callable[[Callable[[], object], str], object],
) -> list[Override]:
    """Have each message sent by ``publish(send, kind, blocking)``, or if it has an answer, by ``deliver(send, kind)``.

    Credentials are hidden in the config, once wandb has converted its values and before it logs or sends them.
    """
    interface = run._interface
    their_publish, their_deliver = interface._publish, interface._deliver

    def on_publish(record: Any, nowait: bool = False) -> None:
        for item in (*record.config.update, *record.run.config.update):  # each is empty in a record of another kind
            item.value_json = redact.hide(item.value_json)
        kind = record.WhichOneof("record_type")
        publish(lambda blocking: their_publish(record, nowait=nowait or not blocking), kind, _thread.is_blocking)

    def on_deliver(record: Any) -> object:
        if _thread.is_blocking:
            return their_deliver(record)
        try:
            return deliver(lambda: their_deliver(record), record.request.WhichOneof("request_type"))
        except TimeoutError as error:
            return _Unanswered(error)

    def on_config(key: object = None, val: object = None, data: Values | None = None) -> None:
        try:
            run._config_callback(key, redact.hide_in(val), redact.hide_in(data))
        except (TypeError, ValueError):  # wandb has sent none of them, but would keep them and raise again
            for name in data or [key]:
                run._config._items.pop(name, None)
            raise

    run._config._set_callback(on_config)
    return [Override(interface, "_publish", on_publish), Override(interface, "_deliver", on_deliver)]


class _Unanswered:
    """An answer that never comes. wandb's callers expect a timeout as they wait, and not as they ask."""

    def __init__(self, error: TimeoutError) -> None:
        self._error = error

    def wait_or(self, *, timeout: float | None) -> None:
        raise self._error


def acknowledge(run: Run) -> None:
    """Return once the service has all that was sent."""
    run._interface.deliver_request_run_status().wait_or(timeout=None)  # type: ignore[union-attr]


def upload_progress(run: Any) -> tuple[object, bool]:
    """Return a value that changes as long as uploads get through, and whether the server has asked wandb to wait."""
    answer = run._interface.deliver_poll_exit().wait_or(timeout=None).response.poll_exit_response
    operations = list(answer.operation_stats.operations)
    working = [(one.desc, one.progress) for one in operations if not one.error_status]
    for operation in operations:  # the list grows meanwhile
        operations += operation.subtasks
    return (answer.pusher_stats.uploaded_bytes, working), any("HTTP 429" in one.error_status for one in operations)


# The end


def finish(run: Run, exit_code: int | None) -> None:
    with _until_written([run]):  # older releases return just before their service writes the end of the file
        _wandbs_class(run)._finish(run, exit_code)


def forget(run: Run) -> None:
    """Let go of a run that has no service to finish it."""
    run._is_finished = True
    stop_console(run)
    run._unregister_telemetry_import_hooks(run.id)
    service.forget_run(run)
    if wandb_globals.own_run() is run:
        sdk.lib.module.unset_globals()


def close_files(runs: list[Run]) -> None:
    """Have the service write out runs that it could not finish. Older releases do not when they are terminated."""
    with _until_written(runs):
        for run in runs:  # a stuck service would block the call, and a dead one has nothing left to write
            threads.start_task(lambda run=run: service.connection().inform_finish(run.id))  # type: ignore[misc]


@contextlib.contextmanager
def _until_written(runs: list[Run]) -> Iterator[None]:
    """After the block, wait up to a second for each run's file to grow."""

    def sizes() -> set[tuple[str, int]]:
        files = [run._settings.sync_file for run in runs]
        return {(file, os.path.getsize(file)) for file in files if os.path.exists(file)}

    before = sizes()
    yield
    threads.poll(lambda: before.isdisjoint(sizes()), 1)


# The console


@contextlib.contextmanager
def capturing_console(run: Run, is_wanted: Callable[[], bool] | None) -> Iterator[None]:
    """Send what this process prints to the run. ``is_wanted`` picks the threads, which wandb's own capture cannot."""

    def send(stream: str, text: str) -> None:
        if is_wanted and is_wanted():
            run._console_raw_callback(stream, text)  # type: ignore[arg-type]

    if is_wanted is None:
        run._console_start()
        yield
        stop_console(run)
    else:
        from lightning_wandb_xla.util import console

        with console.listening(send):
            yield


def stop_console(run: Run) -> None:
    if run._interface is not None:
        run._console_stop()
        run._out_redir = run._err_redir = None
