"""Gives a logged torchmetrics object the data of all XLA cores, as it has under DDP.

torchmetrics syncs only through ``torch.distributed``, which Lightning's XLA strategy does not start. One core alone may
ask for a value, as the progress bar does, so that is no time to sync. The cores instead exchange whatever they have
logged at the points that each of them passes, and Lightning finds the values computed.
"""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from lightning_wandb_xla.session.stage import this_thread
from lightning_wandb_xla.util import nested
from lightning_wandb_xla.util.log import process_warnings
from lightning_wandb_xla.util.patch import TRAINERS, Patches
from lightning_wandb_xla.xla import collectives

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

patches = Patches()
_UNSYNCED = "On XLA, a logged torchmetrics object gives the value of one core's data."
#: For each metric within a logged object, its states by their names.
States = list[dict[str, Any]]


@patches.wrap(TRAINERS, "loops.fit_loop:_FitLoop.on_advance_end", why=_UNSYNCED)
@patches.wrap(TRAINERS, "loops.evaluation_loop:_EvaluationLoop.on_run_end", why=_UNSYNCED)
def _end_epoch(original: Callable[..., object], loop: Any) -> object:
    while not _sync(loop.trainer, is_last=True):  # this core has had no batch of some loader
        pass
    return original(loop)


@patches.wrap(TRAINERS, "loops.evaluation_loop:_EvaluationLoop._store_dataloader_outputs", why=_UNSYNCED)
def _end_loader(original: Callable[..., None], loop: Any) -> None:
    _sync(loop.trainer, is_last=False)
    original(loop)


@patches.wrap(TRAINERS, "trainer.call:_call_lightning_module_hook", why=_UNSYNCED)
def _call_hook(original: Callable[..., object], trainer: "Trainer", name: str, *args: object, **kwargs: object) -> Any:
    result = original(trainer, name, *args, **kwargs)
    if name.endswith("_epoch_end") and not trainer.predicting:  # before the callbacks that monitor a value
        _sync(trainer, is_last=True)
    return result


def _sync(trainer: Any, is_last: bool) -> bool:
    """Compute the logged objects from all cores' states. Return whether all cores have come to their last exchange."""
    # Each core has the same model, whatever it has logged.
    if trainer is not this_thread.trainer or not _metrics_in(trainer.lightning_module):
        return True
    results = {
        key: result
        for key, result in trainer._results.valid_items()
        if not result.is_tensor and result.meta.on_epoch and _unsynced(result.value)
        if result._computed is not getattr(result, "_synced", False)  # or it has the value that we gave it last
    }
    own = {key: [one.metric_state for one in _unsynced(result.value)] for key, result in results.items()}
    answers = collectives.all_gather_object((is_last, apply_to_collection(own, Tensor, lambda one: one.detach().cpu())))
    for key in sorted(results):
        of_cores = [states[key] for _, states in answers if key in states]
        if len(of_cores) > 1:
            with process_warnings.warn_on_error(f"sync {key} across the cores"):
                _compute(results[key], of_cores, do_all_log=len(of_cores) == len(answers))
    return all(is_last for is_last, _ in answers)


def _metrics_in(module: torch.nn.Module) -> list[Metric]:
    return [one for one in module.modules() if isinstance(one, Metric)]


def _unsynced(logged: Metric) -> list[Metric]:
    """Return the metrics in an object that would sync under DDP, and do not here. A wrapper has several."""
    return [one for one in _metrics_in(logged) if one.sync_on_compute and not one.distributed_available_fn()]


def _compute(result: Any, of_cores: list[States], do_all_log: bool) -> None:
    """Compute the value with all cores' states in the place of this core's own."""
    with contextlib.ExitStack() as stack:
        for metric, *states in zip(_unsynced(result.value), *of_cores, strict=True):
            changes: dict[str, object] = {"_to_sync": False}
            if metric.dist_sync_fn is None:
                changes |= {name: _merged(metric, name, states) for name in metric._reductions}
            elif do_all_log:
                changes = {"distributed_available_fn": lambda: True}
            else:
                return
            metric._computed = None
            for name, value in changes.items():
                stack.callback(setattr, metric, name, getattr(metric, name))
                setattr(metric, name, value)
        result._computed = None
        with collectives.own_order(result.value.device):  # the script's `dist_sync_fn` may have some
            result._synced = result._computed = apply_to_collection(result.compute(), Tensor, Tensor.cpu)


def _merged(metric: Metric, name: str, states: States) -> object:
    """Join one state of all cores as torchmetrics does. Their lists may differ in length."""
    parts, reduce = [one[name] for one in states], metric._reductions[name]
    joined: Any = nested.leaves(parts) if isinstance(parts[0], list) else torch.stack(parts)
    if reduce and len(joined):
        joined = reduce(joined)  # type: ignore[operator]
    return apply_to_collection(joined, Tensor, Tensor.to, metric.device)
