"""A run that is open in this process, and what we do when its service dies."""

import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_wandb_xla.notices import Once, warn
from lightning_wandb_xla.run import outbox
from lightning_wandb_xla.run.board import Board
from lightning_wandb_xla.run.handle import Handle
from lightning_wandb_xla.run.rows import PLAIN, History
from lightning_wandb_xla.upstream import background
from lightning_wandb_xla.upstream import wandb as upstream

TICK = 0.5


class Link:
    """``run`` is None in a worker of a disabled run, or of one whose service has died."""

    def __init__(self, run: upstream.Run, handle: Handle, board: Board, tick: Callable[[], None]) -> None:
        self.run, self.handle, self._board = run, handle, board
        self.dead = board.has("dead")
        self.history = History(self._write)
        self._once = Once()
        self._stop_console: Callable[[], None] | None = None
        self._closed = threading.Event()
        # Not on the outbox's thread: that one may be reading from a core that hangs.
        self._ticker = threading.Thread(target=self._tick, args=(tick,), name="lightning-wandb-xla-tick", daemon=True)
        background.try_to_start(self._ticker)

    @property
    def live(self) -> bool:
        return self.run is not None and self.handle.service is not None and not self.dead

    def freeze(self, key: str, value: Any) -> dict[str, Any]:
        """The value as plain data, so that the user may change or delete it now. Empty if wandb cannot take it."""
        if not self.live:
            return {key: value} if not self.dead or isinstance(value, int | float) else {}
        try:
            return upstream.to_json(self.run, key, value)
        except Exception as error:
            self.refuse(key, error)
            return {}

    def refuse(self, key: object, error: object) -> None:
        self._once(key, f"wandb cannot take the value of {key!r}, so that key is left out of its rows: {error}")

    def _write(self, data: dict[str, Any], step: int | None, commit: bool | None) -> None:
        if self.run is not None and not self.dead:
            try:
                upstream.log(self.run, data, step, commit)
            except (TypeError, ValueError):  # a plain value's key can be wrong too
                upstream.log(self.run, self._with_good_keys(data), step, commit)
        if self.dead:  # perhaps found out just now, by this very row
            with self._unsent.open("a") as file:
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

    @property
    def _unsent(self) -> Path:
        return Path(self.handle.dir).parent / "unsent-rows.jsonl"

    def mark_dead(self) -> None:
        if self.dead:
            return
        self.dead = True
        if not self._board.has("dead"):
            self._board.post("dead")
            warn(f"wandb's service has died. Training goes on, and later scalar rows are kept in {self._unsent}")

    def check_service(self) -> None:
        if self.live and not upstream.service_answers(str(self.handle.service)):
            self.mark_dead()

    def acknowledge(self) -> None:
        self.check_service()
        if self.live:
            try:
                upstream.acknowledge(self.run, outbox.DEADLINE)
            except Exception as error:
                self._once("ack", f"wandb did not confirm the last rows, which may be lost: {error!r}")

    def capture_console(self, on: bool, wanted: Callable[[], bool] | None) -> None:
        if self._stop_console is not None and not on:
            self._stop_console()
            self._stop_console = None
        elif self._stop_console is None and on and self.live:
            # Under console="redirect" the launcher already hears its workers, by their file descriptors.
            inherited = wanted is not None and not self.handle.console.startswith("wrap")
            self._stop_console = None if inherited else upstream.capture_console(self.run, wanted)

    def _tick(self, tick: Callable[[], None]) -> None:
        while not self._closed.wait(TICK):
            try:
                tick()
            except Exception as error:
                self._once("tick", f"A background update of the run failed in process {os.getpid()}: {error!r}")

    def close(self) -> None:
        self._closed.set()
        if self._ticker.is_alive():
            self._ticker.join(outbox.DEADLINE)
        self.capture_console(False, None)
