"""A tracker for Hugging Face Accelerate."""

from typing import Any

from accelerate.tracking import GeneralTracker
from torch import nn

from lightning_wandb_xla.metrics import watch
from lightning_wandb_xla.metrics.recorder import Recorder
from lightning_wandb_xla.run import birth, options, sharing
from lightning_wandb_xla.upstream import accelerate as upstream

__all__ = ["XlaSafeWandbTracker"]


class XlaSafeWandbTracker(GeneralTracker):
    """Logs one exact Weights & Biases run: ``Accelerator(log_with=XlaSafeWandbTracker(project="p"))``.

    Args:
        project: The project. Accelerate does not pass on the name given to ``init_trackers``.
        eager: Create the run now. If false, the writer creates it in ``init_trackers``.
        **kwargs: Passed to ``wandb.init``.
    """

    name = "wandb"
    requires_logging_directory = False
    main_process_only = False  # the recorder knows which core writes

    def __init__(self, project: str | None = None, *, eager: bool = True, **kwargs: Any) -> None:
        upstream.keep_the_environment()
        self._recorder = birth.start(Recorder, options.checked({"project": project}, kwargs), eager, axis=False)
        self._watches = self._recorder.watches

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        upstream.keep_the_environment()

    @property
    def tracker(self) -> Any:
        """The run, for the writer. Every other rank gets a stand-in."""
        sharing.expect(self._recorder)
        return self._recorder.experiment

    def start(self) -> None:
        """Accelerate calls this, ``log`` and ``finish`` on the main process alone."""
        if self._recorder.writer() is not None:
            sharing.publish(self._recorder)  # the process group is younger than the run

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.tracker.config.update(values, allow_val_change=True)

    def log(self, values: dict[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        self._recorder.log_alone(values, step, commit)

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """As the logger's ``watch``."""
        watch.add(self._watches, self._recorder, model, log, log_freq, log_graph)

    def finish(self, exit_code: int | None = None) -> None:
        """End the run. In a worker of a launcher that holds the run, only flush."""
        self._recorder.finish(exit_code)
