"""Follows one core, and posts the evidence that needs no logged value. A fault in here costs one warning."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lightning_wandb_xla.diagnosis import findings
from lightning_wandb_xla.diagnosis.evidence import Evidence
from lightning_wandb_xla.diagnosis.loop import Follower
from lightning_wandb_xla.diagnosis.replicas import Weights
from lightning_wandb_xla.diagnosis.slowness import Slowness
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.metrics import backlog
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.upstream import xla


class Examiner(Follower):
    """Examines the calling thread's core until ``stop``. ``say`` gets each of its findings that is new to the host."""

    def __init__(self, folder: SharedFolder, core: Core, once: Once, say: Callable[[str], object]) -> None:
        self._folder, self._once, self._say = folder, once, say
        self.evidence = Evidence(folder, core.ordinal)
        self.optimizer_steps = 0
        self.slowness = Slowness(self._find)
        self._weights = None if core.world in (1, None) else Weights(self.evidence)
        self.follow()

    def _find(self, cause: str, text: str) -> None:
        if findings.enter(self._folder, cause, text):
            self.evidence.put("findings", cause, text)
            self._say(text)

    def _on_xla(self, call: Callable[..., None], *args: Any) -> None:
        if xla.runtime() is not None:
            try:
                call(*args)
            except Exception as error:
                self._once.failed("examine a step", error)

    def on_batch(self, loader: object, waited: float, is_exhausted: bool) -> None:
        self._on_xla(self.slowness.on_batch, loader, is_exhausted)

    def on_evaluated_batch(self) -> None:
        """Lightning has ended a batch outside training."""
        self._on_xla(self.slowness.on_batch_without_loader, "Lightning")

    def on_backward(self) -> None:
        self.slowness.on_backward()

    def after_sync(self) -> None:
        self._on_xla(self.slowness.on_sync)

    def before_step(self, optimizer: Optimizer) -> None:
        if self._weights is not None:
            backlog.raise_error()  # it is the script's, and must not be taken for a fault of ours below
            with self._once.trying("compare the replicas' weights"):
                self._weights.before_step(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        self.optimizer_steps += 1
        self._on_xla(self.slowness.on_optimizer_step)

    def stop(self) -> None:
        super().stop()
        self._on_xla(self.slowness.stop)
