"""A run that is open in this process.

Guaranteed: no call waits for a service that has stopped answering for longer than one deadline, and none raises because
the service has died; each row that cannot be sent is counted, and its numbers are kept in a file. Not guaranteed: the
rows that the service had taken but not yet written when it died.
"""

import json
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from lightning_wandb_xla import deadline, nested
from lightning_wandb_xla.job import credentials, notes
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.handle import Handle
from lightning_wandb_xla.notices import Once, warn
from lightning_wandb_xla.run import sender
from lightning_wandb_xla.run.losses import Losses
from lightning_wandb_xla.run.rows import PLAIN, History, Row
from lightning_wandb_xla.upstream import wandb_config, wandb_managed, wandb_run
from lightning_wandb_xla.upstream.patching import Override

T = TypeVar("T")
#: How long work may take before we ask whether the service still answers.
SLOW = 2.0
_DIED = "wandb's service has died"


class Connection:
    """Sends to one open run. ``run`` is None in a worker of a disabled run, and if ``fault`` kept it out of reach."""

    def __init__(
        self, run: wandb_run.Run, handle: Handle, folder: SharedFolder, losses: Losses, fault: str | None = None
    ) -> None:
        self.run, self.handle, self._folder, self._losses = run, handle, folder, losses
        self._fault = _DIED if folder.has(notes.SERVICE_DIED) else None
        self._history, self._once = History(self._write, losses.add), Once()
        self._overdue: Future[None] | None = None  # a question that the service has not answered in time
        self._overrides: list[Override] = []
        self._stop_console: Callable[[], None] | None = None
        self._may_capture = handle.console != "off"
        if fault:
            self._fail(fault)

    @property
    def is_dead(self) -> bool:
        return self._fault is not None

    @property
    def is_live(self) -> bool:
        return self.run is not None and self.handle.service is not None and not self.is_dead

    @property
    def is_frozen(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    # Rows

    def add(self, row: Row) -> None:
        """Write a row. It is called on the sender's thread."""
        self._history.add(row)

    def add_waiting_rows(self) -> None:
        """Write our own rows that were waiting for the script's next. It is called on the sender's thread."""
        self._history.flush()

    def freeze(self, key: str, value: Any) -> dict[str, Any]:
        """The value as plain data, so that the user may change or delete it now. Empty if wandb cannot take it."""
        if not self.is_live:
            return {} if self.is_dead else {key: value}
        try:
            if all(type(leaf) in PLAIN or isinstance(leaf, Tensor | np.ndarray) for leaf in nested.leaves(value)):
                return wandb_run.to_json(self.run, key, value)
            return self.call(lambda: wandb_run.to_json(self.run, key, value))  # media needs the service
        except Exception as error:
            self.refuse(key, error)
            return {}

    def refuse(self, key: object, error: object) -> None:
        self._once(key, f"wandb cannot take the value of {key!r}, so that key is left out of its rows: {error}")

    def _write(self, data: dict[str, Any], step: int | None, commit: bool | None) -> None:
        if self.run is not None and not self.is_dead:
            try:
                wandb_run.log(self.run, data, step, commit)
            except (TypeError, ValueError):  # a plain value's key can be wrong too
                wandb_run.log(self.run, self._with_good_keys(data), step, commit)
        if self._fault is not None:  # perhaps found out just now, by this very row
            self._keep(data)

    def _keep(self, data: dict[str, Any]) -> None:
        self._losses.add(self._fault or _DIED, warn=False)
        with self._once.trying("keep the rows that cannot be sent"), self._unsent.open("a") as file:
            file.write(json.dumps({str(k): v for k, v in data.items() if type(v) in PLAIN}) + "\n")

    def _with_good_keys(self, data: dict[Any, Any]) -> dict[str, Any]:
        good = {}
        for key, value in data.items():
            try:
                str.encode(key)
                good[key] = value
            except (TypeError, ValueError):
                self.refuse(key, "a key must be valid text")
        return good

    # The service

    @property
    def _unsent(self) -> Path:
        return Path(self.handle.dir).parent / "unsent-rows.jsonl"

    def _fail(self, fault: str) -> None:
        if self._fault is not None:
            return
        self._fault = fault
        if not self._folder.has(notes.SERVICE_DIED):  # else another process has said so
            if fault == _DIED:
                self._folder.post(notes.SERVICE_DIED)
            warn(f"Training goes on, but {fault}. Later scalar rows are kept in {self._unsent}")

    def acknowledge(self) -> bool:
        """Wait for the service to take all that was sent, and return whether it did so in time."""
        if not self.is_live or self.is_frozen:
            return False
        question = deadline.start(lambda: wandb_run.acknowledge(self.run))
        if not deadline.wait(question, sender.DEADLINE):
            self._overdue = question
            self._once("frozen", "wandb's service has stopped answering, so the last rows may be lost.")
            return False
        if (error := question.exception()) is not None and not isinstance(error, TimeoutError):
            self._fail(_DIED)
        return error is None

    def call(self, work: Callable[[], T]) -> T:
        """Wait for ``work`` as long as the service answers, which a large upload may need. Else ``TimeoutError``."""
        if not self.is_frozen:
            task = deadline.start(work)
            while not deadline.wait(task, SLOW) and self.acknowledge():
                pass
            if task.done():
                return task.result()
        raise TimeoutError("wandb's service has stopped answering")

    # The run's own methods

    def intercept(
        self,
        target: wandb_managed.Target,
        after_rows: Callable[[Callable[[], None]], None],
        wait_for_rows: Callable[[], object],
    ) -> None:
        """Give the run's ``log``, ``watch``, ``unwatch`` and ``finish`` to ``target``, and guard all that it sends.

        Rows wait in a queue, so whatever depends on them must wait too: the summary, metric definitions and the step.
        Our own threads go straight to wandb, since they must get through even if that queue is stuck.
        """

        def send_now(send: Callable[[bool], None], block: bool) -> None:
            try:
                send(block)
            except OSError:
                self._fail(_DIED)

        def publish(send: Callable[[bool], None], follows_rows: bool) -> None:
            if follows_rows and not deadline.in_background():
                after_rows(lambda: send_now(send, True))
            else:
                send_now(send, deadline.in_background())

        def deliver(send: Callable[[], T], follows_rows: bool) -> T:
            if deadline.in_background():
                return send()
            if follows_rows:
                wait_for_rows()
            return self.call(send)

        if self.run is not None:
            wandb_managed.manage(self.run, target)
        if self.is_live:
            self._overrides = wandb_run.take_messages(self.run, publish, deliver, credentials.hide)
            wandb_config.clean_updates(self.run, credentials.hide_in)

    def give_back(self) -> None:
        """Undo ``intercept``, for a run that stays open."""
        wandb_managed.release(self.run)
        while self._overrides:
            self._overrides.pop().undo()

    def leave_console_alone(self) -> None:
        """Never capture the console, since wandb has set that up for the script's own run."""
        self._may_capture = False

    def capture_console(self, on: bool, wanted: Callable[[], bool] | None = None) -> None:
        if self._stop_console is not None and not on:
            self._stop_console()
            self._stop_console = None
        elif self._stop_console is None and on and self.is_live and self._may_capture:
            # Under console="redirect" the launcher already hears its workers, by their file descriptors.
            inherited = wanted is not None and not self.handle.console.startswith("wrap")
            self._stop_console = None if inherited else wandb_run.capture_console(self.run, wanted)
