"""Measures a model that has DTensors, which takes collectives and so every rank."""

import torch
from torch import Tensor

from lightning_wandb_xla.watch import histogram_dtensor
from lightning_wandb_xla.watch.measure import NOT_ALL, LocalMeasurer


def is_dtensor(tensor: Tensor) -> bool:
    """XLA's own subclass does not count, since SPMD has other means. To import the class would take long."""
    return hasattr(tensor, "placements") and not tensor.is_xla  # type: ignore[attr-defined]


class DTensorMeasurer(LocalMeasurer):
    """Measures the DTensors together with the other ranks, and then the model's other tensors on the writer."""

    def obstacle(self, parameter: Tensor) -> str | None:
        if is_dtensor(parameter):
            return "" if self.watcher.all_ranks_watch else NOT_ALL
        return super().obstacle(parameter)

    def after_update(self) -> None:
        self._shared_names()  # to decide now, before a rank that begins to watch later could seem to be in step

    def measure(self, kind: str) -> None:
        names = self._shared_names()
        meshes = [self.parameters[name].device_mesh for name in names]  # type: ignore[attr-defined]
        if histogram_dtensor.is_true_anywhere(self.watcher.is_stopped, meshes):
            self.watcher.note_that_a_rank_has_stopped()
        else:
            tensors = [self.tensor_of(kind, name) for name in names]
            for i in histogram_dtensor.too_costly(tensors):
                tensors[i] = None
                self.report.cannot_see(
                    "large gradients such as that of {!r}, which the ranks have yet to add up", names[i]
                )
            self.report.add(kind, names, histogram_dtensor.stats_of_all(tensors, meshes))
        super().measure(kind)

    def _shared_names(self) -> list[str]:
        """Return the names of the DTensors, if every rank measures them at this optimizer's steps."""
        names = [name for name, one in self.parameters.items() if is_dtensor(one) and not one.is_complex()]
        if names and self.watcher.all_ranks_watch is None:
            # On a GPU the host runs ahead. Once the device is through, every rank has begun this step.
            mesh = self.parameters[names[0]].device_mesh  # type: ignore[attr-defined]
            getattr(torch, mesh.device_type).synchronize()
            self.watcher.take_roll_call()
        return names if self.watcher.all_ranks_watch and self.held.keys() & names else []
