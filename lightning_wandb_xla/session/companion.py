"""With ``per_core`` or ``health``, the run in which a host that is not the writer's keeps its cores' values."""

import functools
from typing import Any

from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.handle import Handle
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.run import ending, opening
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.session.parts import Parts

_NOTE = opening.COMPANION


class Companion:
    """The host's first core creates it. The host's launcher ends it."""

    def __init__(self, folder: SharedFolder, once: Once) -> None:
        self._folder = folder
        self.parts = Parts(folder, once, defer=bool)

    def open(self, main: Handle, host: int, init: dict[str, Any], service: str | None) -> None:
        if self.parts.connection is None and not self._attach(init):
            run = opening.create_companion(main, host, init, service, "per_core")
            self._folder.post(_NOTE, handle := Handle.of(run))
            self._connect(run, handle)

    def _attach(self, init: dict[str, Any]) -> bool:
        if found := self._folder.read(_NOTE):
            self._connect(opening.attach(Handle(*found), None, init), Handle(*found))
        return bool(found)

    def _connect(self, run: Any, handle: Handle) -> None:
        self.parts.connect(Connection(run, handle, self._folder, self.parts.losses))
        self.parts.collect_from(self._folder)

    def add(self, row: Row) -> None:
        if (connection := self.parts.connection) is not None:
            self.parts.sender.put(functools.partial(connection.add, row))

    def end(self, init: dict[str, Any], exit_code: int, limit: float | None) -> None:
        if self.parts.connection is None:
            self._attach(init)
        if (connection := self.parts.connection) is not None:
            self.parts.close()
            self._folder.remove(_NOTE)
            ending.finish(connection, exit_code, limit)
