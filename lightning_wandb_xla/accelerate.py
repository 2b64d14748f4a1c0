"""A tracker for Hugging Face Accelerate."""

from typing import Any

import wandb
from accelerate.tracking import GeneralTracker
from torch import nn

from lightning_wandb_xla.adapter import arguments
from lightning_wandb_xla.adapter.holder import Holder
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.run import options
from lightning_wandb_xla.run.plan import Options, Plan
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.session import start
from lightning_wandb_xla.upstream import accelerate as upstream
from lightning_wandb_xla.upstream import patches

__all__ = ["XlaSafeWandbTracker"]


class XlaSafeWandbTracker(Holder, GeneralTracker):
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
    main_process_only = False  # the session knows which core writes

    def __init__(
        self,
        project: str | None = None,
        *,
        eager: bool = True,
        stall_timeout: float | None = None,
        health: bool = False,
        **kwargs: Any,
    ) -> None:
        arguments.check(eager=eager, stall_timeout=stall_timeout, health=health)
        own = Options(axis=False, stall_timeout=stall_timeout, health=health)
        plan = Plan(options.checked({"project": project, **kwargs}), own)
        self._held = start(plan, eager and project is not None, log_in=eager)
        _install()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _install()

    def _take_arguments(self, project: str, init_kwargs: dict[str, Any]) -> None:
        session = self._session
        named = {} if "project" in session.plan.init else {"project": project}
        changed = options.checked({**named, **init_kwargs})
        if "config" in changed:
            changed["config"] = {**session.plan.init.get("config", {}), **changed["config"]}
        session.update_arguments(changed, "init_trackers()")
        # A script may call this on its main process alone, which the store allows and an XLA collective does not.
        may_agree = session.plan.options.monitors and cores.thread_core() is None
        session.join(cores.process_core() if may_agree else None)

    @property
    def tracker(self) -> Any:
        """The run, for the writer. Every other rank gets a stand-in."""
        return self._session.experiment(expect_writer=True)

    run = tracker

    def start(self) -> None:
        """Open the run. Accelerate calls this, ``log`` and ``finish`` on the main process alone."""
        self._session.experiment()
        self._session.join()

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.tracker.config.update(options.checked({"config": values}).get("config", {}), allow_val_change=True)

    def log(self, values: dict[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        self._session.log(Row.of_user(values, step, commit), on_every_core=False)

    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Log each key's list of images. As in Accelerate's own tracker, each key gets a call of ``log``."""
        for key, images in values.items():
            if (read := self._session.read_media(key, images)) is not None:
                self.log({key: [wandb.Image(image) for image in read]}, step, **kwargs)

    def log_table(
        self,
        table_name: str,
        columns: list[Any] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Log a table made from ``columns`` and ``data``, or from a ``dataframe``."""
        if (read := self._session.read_media(table_name, [data])) is not None:
            self.log({table_name: wandb.Table(columns=columns, data=read[0], dataframe=dataframe)}, step, **kwargs)

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of the model's gradients or parameters, as the logger's ``watch`` does."""
        self._session.watches.add(model, log, log_freq, log_graph)

    def finish(self, exit_code: int | None = None) -> None:
        """End the run. In a worker of a launcher that holds the run, only flush."""
        self._session.finish(exit_code)


def _install() -> None:
    upstream.keep_the_environment()
    patches.INIT_TRACKERS.wrap(_init_trackers)


def _init_trackers(
    original: Any, accelerator: Any, project_name: str, config: Any = None, init_kwargs: Any = None
) -> Any:
    for tracker in accelerator.log_with:
        if isinstance(tracker, XlaSafeWandbTracker):
            tracker._take_arguments(project_name, (init_kwargs or {}).get(tracker.name, {}))
    return original(accelerator, project_name, config, init_kwargs or {})
