"""Sends rows and calls to one open wandb run.

Guaranteed: no call waits for a service that has stopped answering for longer than one deadline, and none raises because
the service has died; each row that cannot be sent is counted, and its numbers are kept in a file. Not guaranteed: the
rows that the service had taken but not yet written when it died.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Collection
from concurrent.futures import Future
from pathlib import Path

from lightning_wandb_xla.client import annotate
from lightning_wandb_xla.client import run as wandb_run
from lightning_wandb_xla.client.rows import PLAIN, History, Row, Values
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.client.sender import Sender
from lightning_wandb_xla.job.discovery import RunDiscovery
from lightning_wandb_xla.job.run_info import RunInfo
from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.log import WarningCache, warn
from lightning_wandb_xla.util.patch import Override
from lightning_wandb_xla.util.threads import T
from lightning_wandb_xla.util.timeouts import timeouts

_DIED = "wandb's service has died"


class RunClient:
    """``run`` is None in a worker of a disabled run, and if ``fault`` has kept it out of reach."""

    def __init__(
        self,
        run: Run | None,
        info: RunInfo,
        discovery: RunDiscovery,
        sender: Sender,
        fault: str | None = None,
    ) -> None:
        self.run: Run = run  # type: ignore[assignment]  # callers look at `is_live` first
        self.info, self.discovery = info, discovery
        self._sender = sender
        self._history = History(self._write, self._write_own, self._first_free_step, self._sender.lost_rows.add)
        self._warnings = WarningCache()
        self._unsent = Path(info.dir).parent / "unsent-rows.jsonl"
        self._fault = _DIED if discovery.read("service-died") else None
        #: A question that the service has not answered in time.
        self._overdue: Future[None] | None = None
        self._overrides: list[Override] = []
        self._console: contextlib.ExitStack | None = None
        self._known_labels: object = None
        if fault:
            self._fail(fault)

    @property
    def is_dead(self) -> bool:
        return self._fault is not None

    @property
    def is_live(self) -> bool:
        """Whether there is a service to send to."""
        return self.run is not None and self.info.service is not None and self._fault is None

    @property
    def is_unresponsive(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    # Rows

    def send(self, row: Row) -> None:
        """Queue a row of plain values."""
        self._sender.put(functools.partial(self.add, row))

    def add(self, row: Row) -> None:
        """Write a row. It is called on the sender's thread."""
        self._history.add(row)

    def send_waiting_rows(self) -> None:
        """Queue our own rows that were waiting for the script's next."""
        self._sender.put(self._history.flush, rows=0)

    def serialize(self, key: str, value: object, is_media: bool) -> Values:
        """Return the value as plain data, so that the script may change it now. It is empty if wandb cannot take it."""
        if self.is_dead:
            return {}
        if not self.is_live:
            return {key: value}
        try:
            if is_media:  # which needs the service
                return self.call(lambda run: wandb_run.serialize(run, key, value))
            return wandb_run.serialize(self.run, key, value)
        except Exception as error:
            self.refuse(key, error)
            return {}

    def refuse(self, key: object, error: object) -> None:
        message = f"wandb cannot take the value of {key!r}, so that key is left out of its rows: {error}"
        self._warnings.warn_once(key, message)

    def _write(self, data: Values, step: int | None, commit: bool | None) -> None:
        if self.run is not None and self._fault is None:
            try:
                wandb_run.log(self.run, data, step, commit)
            except (TypeError, ValueError):  # a plain value's key can be wrong too
                wandb_run.log(self.run, {key: data[key] for key in data if self._is_good_key(key)}, step, commit)
        if self._fault is not None:  # perhaps found out just now, by this very row
            self._sender.lost_rows.add(self._fault, warn=False)
            with self._warnings.warn_on_error("keep the rows that cannot be sent"), self._unsent.open("a") as file:
                print(json.dumps({str(key): data[key] for key in data if type(data[key]) in PLAIN}), file=file)

    def _write_own(self, data: Values, left_out_of_summary: Collection[str]) -> None:
        if not self.discovery.read("own-rows"):  # a later stage may write from another process
            self.discovery.write("own-rows")
        self._write(data, None, None)
        if left_out_of_summary and self.is_live:
            wandb_run.remove_from_summary(self.run, left_out_of_summary)

    def _first_free_step(self) -> int:
        """Return 0 if only the script's rows have taken steps, since wandb is then right to drop an earlier one."""
        with contextlib.suppress(Exception):  # the row itself will find out what is wrong with the service
            if self.is_live and self.discovery.read("own-rows"):
                return wandb_run.current_step(self.run)
        return 0

    def _is_good_key(self, key: str) -> bool:
        try:
            str.encode(key)
        except (TypeError, ValueError):
            self.refuse(key, "a key must be valid text")
            return False
        return True

    # The service

    def _fail(self, fault: str) -> None:
        if self._fault is not None:
            return
        self._fault = fault
        if not self.discovery.read("service-died"):  # else another process has said so
            self.discovery.write("service-died", fault == _DIED)
            warn(f"Training goes on, but {fault}. Later scalar rows are kept in {self._unsent}")

    def acknowledge(self) -> bool:
        """Wait for the service to take all that was sent, and return whether it did so in time."""
        if not self.is_live or self.is_unresponsive:
            return False
        question = wandb_run.start_blocking(lambda: wandb_run.acknowledge(self.run))
        if not threads.wait(question, timeouts.unresponsive):
            self._overdue = question
            self._warnings.warn_once("overdue", "wandb's service has stopped answering, so the last rows may be lost.")
            return False
        if not isinstance(question.exception(), TimeoutError | None):
            self._fail(_DIED)
        return question.exception() is None

    def call(self, work: Callable[[Run], T]) -> T:
        """Wait for ``work(run)`` as long as the service answers, which a large upload may need, or else raise."""
        if not self.is_unresponsive:
            task = wandb_run.start_blocking(lambda: work(self.run))
            while not threads.wait(task, timeouts.slow_call) and self.acknowledge():
                pass
            if task.done():
                return task.result()
        raise TimeoutError("wandb's service has stopped answering")

    def try_call(self, what: str, work: Callable[[Run], object]) -> None:
        """Do ``work(run)`` if the run can be reached. A fault costs a warning: "Could not <what>"."""
        if self.is_live and not self.is_unresponsive:
            with self._warnings.warn_on_error(what):
                self.call(work)

    # The script's own use of the run

    def intercept(
        self,
        manager: object,
        after_rows: Callable[[Callable[[], None]], None],
        wait_for_rows: Callable[[], object],
    ) -> None:
        """Give the run's ``log``, ``watch``, ``unwatch`` and ``finish`` to ``manager``, and guard all that it sends.

        Rows wait in a queue, so whatever depends on them must wait too: the summary, metric definitions and the step.
        """

        def send_now(send: Callable[[bool], None], blocking: bool) -> None:
            try:
                send(blocking)
            except OSError:
                self._fail(_DIED)

        def publish(send: Callable[[bool], None], kind: str, blocking: bool) -> None:
            if kind == "run" and not blocking:
                self._known_labels = annotate.note_labels(self.run, self.discovery)
            if kind in ("summary", "metric") and not blocking:
                after_rows(lambda: send_now(send, blocking=True))
            else:
                send_now(send, blocking)

        def deliver(send: Callable[[], object], kind: str) -> object:
            if kind in ("get_summary", "history_step"):
                wait_for_rows()
            return self.call(lambda run: send())

        if self.run is not None:
            wandb_run.manage(self.run, manager)
        if self.is_live:
            self._overrides = wandb_run.intercept_messages(self.run, publish, deliver)

    def release(self) -> None:
        """Undo ``intercept``, for a run that stays open."""
        wandb_run.release(self.run)
        while self._overrides:
            self._overrides.pop().undo()

    def follow_labels(self) -> None:
        """Take the name, tags and notes that another process has given the run."""
        versions = self.discovery.read("labels")
        if self.is_live and versions and versions != self._known_labels:
            self._known_labels = versions
            annotate.use_labels(self.run, versions[-1])

    def capture_console(self, on: bool, is_wanted: Callable[[], bool] | None = None) -> None:
        """Send what this process prints to the run, or stop. In a worker, ``is_wanted`` picks the threads."""
        # Under console="redirect" the main process already hears its workers, by their file descriptors.
        is_heard = is_wanted is not None and not self.info.console.startswith("wrap")
        if self._console is not None and not on:
            self._console.close()
            self._console = None
        elif self._console is None and on and self.is_live and self.info.console != "off" and not is_heard:
            self._console = contextlib.ExitStack()
            self._console.enter_context(wandb_run.capturing_console(self.run, is_wanted))
