"""A tracker for Hugging Face Accelerate."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import wandb
from accelerate.tracking import GeneralTracker
from torch import nn

from lightning_wandb_xla.client import arguments
from lightning_wandb_xla.client.arguments import InitArguments
from lightning_wandb_xla.client.rows import Row
from lightning_wandb_xla.rank import process_rank, thread_rank
from lightning_wandb_xla.session import options
from lightning_wandb_xla.session.holder import SessionHolder
from lightning_wandb_xla.session.join import join, start_work
from lightning_wandb_xla.session.options import LoggerOptions
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.start import start_session
from lightning_wandb_xla.util import patch

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["XlaSafeWandbTracker"]
_patches, _xla_patches = patch.Patches(), patch.Patches()


class XlaSafeWandbTracker(SessionHolder, GeneralTracker):
    """Logs one exact Weights & Biases run: ``Accelerator(log_with=XlaSafeWandbTracker(project="p"))``.

    Args:
        project: The project. Without it, the run waits for the name that is given to ``init_trackers``.
        eager: Create the run now. If false, the writer creates it in ``init_trackers``.
        stall_timeout: As the logger's.
        health: As the logger's.
        **kwargs: Passed to ``wandb.init``.
    """

    name = "wandb"
    requires_logging_directory = False
    main_process_only = False  # the session knows which rank writes

    def __init__(
        self,
        project: str | None = None,
        *,
        eager: bool = True,
        stall_timeout: float | None = None,
        health: bool | list[str] = False,
        **kwargs: object,
    ) -> None:
        health = options.as_health(health)
        options.validate(eager=eager, stall_timeout=stall_timeout, health=health)
        own = LoggerOptions(axis=False, stall_timeout=stall_timeout, health=health)
        init = arguments.validate({"project": project, **kwargs})
        self._hold(start_session(init, own, eager and project is not None, log_in=eager))

    def _hold(self, session: Session) -> None:
        super()._hold(session)
        _patches.apply_while_alive(session)
        if "torch_xla" in sys.modules:
            _xla_patches.apply_while_alive(session)

    def _take_arguments(self, project: str, given: InitArguments) -> None:
        session = self._session
        if "project" not in session.init:
            given = {"project": project, **given}
        changed = arguments.validate(given)
        if "config" in changed:
            changed["config"] = session.init.get("config", {}) | changed["config"]
        session.update_init(changed, "init_trackers()")
        # A script may call this on its main process alone, which the store allows and an XLA collective does not.
        rank = process_rank()
        if rank and thread_rank() is None and (session.options.health or session.options.stall_timeout):
            join([session], rank)
        else:
            self._start_work()

    def _start_work(self) -> None:
        self._session.publish()  # a process group may be younger than the run
        start_work(self._session)

    @property
    def tracker(self) -> Any:
        """The run, for the writer. Every other rank gets a stand-in."""
        self._session.expect_writer()
        return self._session.experiment()

    run = tracker

    def start(self) -> None:
        """Open the run. Accelerate calls this, ``log`` and ``finish`` on the main process alone."""
        self._session.experiment()
        self._start_work()

    def store_init_configuration(self, values: dict[str, object]) -> None:
        self.tracker.config.update(arguments.validate({"config": values}).get("config", {}), allow_val_change=True)

    def log(self, values: dict[str, object], step: int | None = None, commit: bool | None = None) -> None:
        self._session.log(Row.of_user(values, step, commit), on_every_rank=False)

    def log_images(self, values: dict[str, object], step: int | None = None, **kwargs: bool) -> None:
        """Log each key's list of images. As in Accelerate's own tracker, each key gets a call of ``log``."""
        for key, images in values.items():
            read: Any = self._session.read_media(key, images)
            if read is not None:
                self.log({key: [wandb.Image(image) for image in read]}, step, **kwargs)

    def log_table(
        self,
        table_name: str,
        columns: list[str | int] | None = None,
        data: list[list[object]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: bool,
    ) -> None:
        """Log a table made from ``columns`` and ``data``, or from a ``dataframe``."""
        read: Any = self._session.read_media(table_name, [data])
        if read is not None:
            self.log({table_name: wandb.Table(columns=columns, data=read[0], dataframe=dataframe)}, step, **kwargs)

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of the model's gradients or parameters, as the logger's ``watch`` does."""
        self._session.watches().watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    def finish(self, exit_code: int | None = None) -> None:
        """End the run. In a worker whose main process holds the run, only flush."""
        self._session.finish(exit_code)


@_patches.wrap(
    "accelerate",
    "accelerator:Accelerator.init_trackers",
    why="A tracker object is not given the project's name or init_kwargs.",
)
def _init_trackers(
    original: Callable[..., None],
    accelerator: "Accelerator",
    project_name: str,
    config: object = None,
    init_kwargs: dict[str, InitArguments] | None = None,
) -> None:
    init_kwargs = init_kwargs or {}
    for tracker in accelerator.log_with:
        if isinstance(tracker, XlaSafeWandbTracker):
            tracker._take_arguments(project_name, init_kwargs.get(tracker.name, {}))
    original(accelerator, project_name, config, init_kwargs)


@_xla_patches.wrap(
    "accelerate",
    "utils.environment:clear_environment",
    why="Accelerator() empties os.environ for a moment, and a sibling PJRT thread then misses its variables.",
)
@contextlib.contextmanager
def _hide_only_its_own_variables(original: object) -> Iterator[None]:
    with patch.lock:  # if two threads did it together, the variables would be lost for good
        hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("ACCELERATE_")}
        try:
            yield
        finally:
            os.environ.update(hidden)
