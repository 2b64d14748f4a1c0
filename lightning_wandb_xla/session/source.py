"""Takes the calls of the objects that we hand out: the run, its stand-in and the watches."""

from collections.abc import Mapping
from typing import Any

from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.metrics.recorder import Recorder
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.buffer import Call
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.session import closer, opener, writer
from lightning_wandb_xla.session.context import Context
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.state import Ender, Event


class RunSource:
    def __init__(self, context: Context) -> None:
        self._context = context

    def is_current(self) -> bool:
        return registry.current() is self._context

    # The run's own methods

    def log(self, data: Mapping[str, Any], step: Any = None, commit: bool | None = None) -> None:
        writer.log(self._context, Row.of_user(data, step, commit))

    def watch(self, *args: Any, **kwargs: Any) -> None:
        self._context.watches.watch(*args, **kwargs)

    def unwatch(self, models: Any = None) -> None:
        self._context.watches.unwatch(models)

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        if self._context.state.ender is Ender.USER:  # the script is finishing its own run
            self._context.apply(Event.CLAIMED)
        closer.finish(self._context, exit_code)

    # For the stand-in

    def handle(self, wait: bool = True) -> Handle | None:
        return self._context.handle(wait)

    def details(self) -> Details | None:
        return self._context.details()

    def planned_arguments(self) -> dict[str, Any]:
        return self._context.planned_arguments()

    def run(self) -> Any:
        return opener.live_run(self._context)

    def call(self, call: Call) -> Any:
        return writer.call(self._context, call)

    def session(self) -> Session:
        return Session(self._context)

    # For the watches

    @property
    def folder(self) -> SharedFolder:
        return self._context.folder

    @property
    def recorder(self) -> Recorder:
        return self._context.channel.recorder

    @property
    def once(self) -> Once:
        return self._context.once

    @property
    def stage(self) -> str:
        return self._context.ledger.stage

    def core(self) -> Core | None:
        return self._context.core()

    def writer(self) -> Connection | None:
        return opener.open_for_writer(self._context)

    def mark_used(self) -> None:
        self._context.mark_used()

    def on_watched_row(self, row: Row) -> None:
        self._context.features.each(lambda feature: feature.on_watched_row(row))
