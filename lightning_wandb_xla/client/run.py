"""Private names of a wandb run."""

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import wandb

from lightning_wandb_xla import deadline
from lightning_wandb_xla.upstream import patches, wandb_config, wandb_globals, wandb_managed, wandb_service
from lightning_wandb_xla.upstream.patching import Override

Run = Any  # half of what we call on a run is private, and so untyped
_sdk: Any = wandb.sdk  # type: ignore[attr-defined]


def is_real(run: object) -> bool:
    """Whether it is a run of wandb's. ``isinstance`` would pass a mock with a spec."""
    return issubclass(type(run), wandb.Run)


def is_finished(run: Run) -> bool:
    return getattr(run, "_is_finished", False) is True


def is_disabled(run: Run) -> bool:
    return run._interface is None


def server_of(run: Run) -> str | None:
    return None if run._settings._offline else run._settings.base_url


def labels(run: Run) -> tuple[str | None, list[str], str | None]:
    """The name, tags and notes. The public properties would attach in a forked child."""
    return run._settings.run_name, list(run._settings.run_tags or ()), run._settings.run_notes


def know_labels(run: Run, name: str | None, tags: list[str], notes: str | None) -> None:
    """Take what another process has set, and send nothing."""
    run._settings.update_from_dict({"run_name": name, "run_tags": tuple(tags), "run_notes": notes})


def send_labels(run: Run) -> None:
    """Send the name, tags and notes. The public setters also send the config, which may be out of date here."""
    message = run._interface._make_run(run)
    message.ClearField("config")
    run._interface._publish_run(message)


def attach(run_id: str, files: str, config: dict[str, Any], locked: list[str], tensorboard: bool) -> Run:
    """Attach, and add what wandb leaves out: the creator's folder, later config and the TensorBoard patch."""
    run: Run = wandb._attach(run_id)  # type: ignore[attr-defined]
    run._settings.x_files_dir = files  # else media goes under the worker's cwd, and is never uploaded
    wandb_config.fill(run.config, config, locked)
    if tensorboard and not wandb.patched["tensorboard"]:
        importlib.import_module("wandb.integration.tensorboard").patch()
    return run


def use_settings(run: Run, values: dict[str, Any]) -> None:
    run._settings.update_from_dict(values)


# What passes between a run and the service


def take_messages(
    run: Run,
    publish: Callable[[Callable[[bool], None], bool], None],
    deliver: Callable[[Callable[[], Any], bool], Any],
    clean: Callable[[str], str],
) -> list[Override]:
    """Have each message sent by ``publish(send, follows_rows)``, or by ``deliver`` if it has an answer.

    The first ``send`` takes whether it may block. ``clean`` is applied to the config's values.
    """
    interface = run._interface
    their_publish, their_deliver = interface._publish, interface._deliver

    def on_publish(record: Any, nowait: bool = False) -> None:
        kind = record.WhichOneof("record_type")
        for item in (*record.config.update, *record.run.config.update):  # each is empty in a record of another kind
            item.value_json = clean(item.value_json)
        publish(lambda block: their_publish(record, nowait=nowait or not block), kind in ("summary", "metric"))

    def on_deliver(record: Any) -> Any:
        follows_rows = record.request.WhichOneof("request_type") in ("get_summary", "history_step")
        try:
            return deliver(lambda: their_deliver(record), follows_rows)
        except TimeoutError as error:
            return _Unanswered(error)

    return [patches.PUBLISH.on(interface, on_publish), patches.DELIVER.on(interface, on_deliver)]


class _Unanswered:
    """An answer that never comes. wandb's callers expect a timeout as they wait, and not as they ask."""

    def __init__(self, error: TimeoutError) -> None:
        self._error = error

    def wait_or(self, *, timeout: float | None) -> None:
        raise self._error


def log(run: Run, row: dict[str, Any], step: int | None, commit: bool | None) -> None:
    wandb_managed.wandbs_class(run).log(run, row, step, commit)


def to_json(run: Run, key: str, value: Any) -> dict[str, Any]:
    """The first half of ``run.log``: write media to the run's folder, and give what the row will hold."""
    convert = _sdk.data_types.utils.history_dict_to_json
    row = convert(run, run._serialize_custom_charts({key: value}), run._local_step, ignore_copy_err=True)
    return {name: json.loads(wandb.util.json_dumps_safer_history(item)) for name, item in row.items()}


def acknowledge(run: Run) -> None:
    """Return once the service has all that was sent."""
    run._interface.deliver_request_run_status().wait_or(timeout=None)


def upload_progress(run: Run) -> tuple[object, bool]:
    """Return a value that changes as long as uploads get through, and whether the server has asked wandb to wait."""
    answer = run._interface.deliver_poll_exit().wait_or(timeout=None).response.poll_exit_response
    operations = list(answer.operation_stats.operations)
    for operation in operations:  # the list grows meanwhile
        operations += operation.subtasks
    working = [(one.desc, one.progress) for one in answer.operation_stats.operations if not one.error_status]
    return (answer.pusher_stats.uploaded_bytes, working), any("HTTP 429" in one.error_status for one in operations)


def summary_of(run: Run) -> dict[str, Any]:
    return dict(run.summary) if is_disabled(run) else run.summary._as_dict()


# The end


def finish(run: Run, exit_code: int | None) -> None:
    with _until_written([run]):  # older releases return just before their service writes the end of the file
        wandb_managed.wandbs_class(run)._finish(run, exit_code)


def forget(run: Run) -> None:
    """Let go of a run that has no service to finish it."""
    run._is_finished = True
    if not is_disabled(run):
        stop_console(run)
        run._unregister_telemetry_import_hooks(run.id)
    wandb_service.forget_run(run)
    if wandb_globals.own_run() is run:
        wandb_globals.unset()


def close_files(runs: list[Run]) -> None:
    """Have the service write out runs that it could not finish. Older releases do not when they are terminated."""

    def close() -> None:
        for run in runs:
            with contextlib.suppress(Exception):  # a dead service has nothing left to write
                wandb_service.connection().inform_finish(run.id)

    with _until_written(runs):
        deadline.start(close)  # a stuck service would block the call


@contextlib.contextmanager
def _until_written(runs: list[Run]) -> Iterator[None]:
    """After the block, wait up to a second for each run's file to grow."""
    sizes = {run._settings.sync_file: _size(run._settings.sync_file) for run in runs}
    yield
    deadline.poll(lambda: all(_size(file) != size for file, size in sizes.items() if size is not None), 1)


def _size(file: str) -> int | None:
    return os.path.getsize(file) if os.path.exists(file) else None


# The console


def capture_console(run: Run, wanted: Callable[[], bool] | None = None) -> Callable[[], None]:
    """Send what this process prints to the run, and return how to stop. ``wanted`` picks the threads.

    wandb's own capture takes every thread's text, and drops a write that overlaps another thread's.
    """
    if wanted is None:
        run._console_start()
        return lambda: stop_console(run)

    def tee(name: str) -> Override:
        original = getattr(sys, name).write

        def write(text: str) -> int:
            written = original(text)
            if tees and os.getpid() == run._attach_pid and wanted():
                with contextlib.suppress(Exception):  # the user's print must not fail for our sake
                    run._console_raw_callback(name, text)
            return written

        return patches.CONSOLE.on(getattr(sys, name), write)

    def stop() -> None:
        while tees:
            tees.pop().undo()

    tees: list[Override] = []
    tees += [tee("stdout"), tee("stderr")]
    return stop


def stop_console(run: Run) -> None:
    if not is_disabled(run):
        run._console_stop()
        run._out_redir = run._err_redir = None
