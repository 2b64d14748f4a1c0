"""Finds values that are wrong in a way that we cannot put right, and says which key, which line and what cures it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import DistributedSampler

from lightning_wandb_xla import loop
from lightning_wandb_xla.rank import SINGLE_RANK, current_rank
from lightning_wandb_xla.util import frames, nested, xla
from lightning_wandb_xla.util.log import process_warnings
from lightning_wandb_xla.util.patch import TRAINERS, Patches

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

#: The fact in a rank's status: its keys with ``sync_dist``, in each order in which Lightning reduces them.
KEY_ORDER = "sync_dist keys"
_EPOCH_END = "trainer.connectors.logger_connector.logger_connector:_LoggerConnector.on_epoch_end"


def _describe(result: Any) -> str:
    return f"{result.meta.name!r}, logged at {getattr(result, '_line', frames.UNKNOWN)},"


def _report(cause: str, text: str) -> None:
    """Make it a finding if ``health`` or ``--diagnose`` follows this rank, and else a warning."""
    if not loop.tell("on_finding", cause, text):
        process_warnings.warn_once(cause, text)


# One core's share. These are on by default, since Lightning asks torch.distributed whether to warn.

xla_patches = Patches()
#: The ranks that have gathered values themselves. What they log at an epoch's end may be whole.
_gathering: set[object] = set()


def _is_first_of_several_cores() -> bool:
    rank = current_rank() or SINGLE_RANK
    return rank.is_global_zero and rank.world_size != 1 and xla.is_running() and not xla.is_spmd()


@xla_patches.wrap(TRAINERS, "core.module:LightningModule.all_gather", why="A value that is gathered needs no warning.")
def _all_gather(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    _gathering.add(current_rank())
    return original(*args, **kwargs)


@xla_patches.wrap("torchmetrics", "metric:Metric.sync", why="On XLA, compute() gives one core's value in silence.")
def _sync_metric(original: Callable[..., None], metric: Any, *args: object, **kwargs: object) -> None:
    original(metric, *args, **kwargs)
    if metric._is_synced:
        _gathering.add(current_rank())
    elif kwargs.get("should_sync") and metric._should_unsync and _is_first_of_several_cores():
        what = f"{frames.place_here()}: {type(metric).__name__}.compute()"
        _report(
            what,
            f"{what} is the value of one core's data alone, since torchmetrics does not sync on XLA. Give self.log the"
            " metric itself on every core, which XlaSafeWandbLogger syncs, or give the metric a dist_sync_fn as in our"
            " recipe. If one core's value is what you want, pass sync_on_compute=False.",
        )


@xla_patches.wrap(TRAINERS, _EPOCH_END, why="On XLA, Lightning does not warn of a missing sync_dist.")
def _check_sync_dist(original: Callable[..., None], connector: Any) -> None:
    original(connector)
    results = connector.trainer._results.values()
    may_be_whole = current_rank() in _gathering or not all(result.is_tensor for result in results)
    for result in results if connector.trainer.evaluating and _is_first_of_several_cores() else ():
        meta = result.meta
        is_meant = meta.sync.should or meta.sync.rank_zero_only or meta.name in ("step", "epoch")
        if result.is_tensor and meta.on_epoch and not is_meant and not (may_be_whole and "epoch_end" in meta.fx):
            _report(
                f"sync_dist {meta.name}",
                f"{_describe(result)} is the value of one core's data alone. Log it with sync_dist=True, or if it comes"
                " from torchmetrics, log the metric itself.",
            )


# What health and --diagnose look for

patches = Patches()
_FOLLOWED = "No hook shows what the script does with its torchmetrics objects."


@patches.wrap(TRAINERS, "trainer.call:_call_lightning_module_hook", why=_FOLLOWED)
def _call_hook(original: Callable[..., object], trainer: "Trainer", name: str, *args: object, **kwargs: object) -> Any:
    """Note how many updates each metric has from earlier epochs. Once its count is no higher, it has been reset."""
    result, results = original(trainer, name, *args, **kwargs), trainer._results
    if results is not None and name.endswith("_epoch_start"):
        modules = trainer.lightning_module.modules()
        vars(results)["_metrics"] = [[one, one._update_count] for one in modules if hasattr(one, "_update_count")]
    elif name.endswith("_batch_end"):
        for entry in getattr(results, "_metrics", ()):
            if entry[0]._update_count <= entry[1]:
                entry[1] = 0
    return result


@patches.wrap(TRAINERS, "core.module:LightningModule.log", why=_FOLLOWED)
def _log(
    original: Callable[..., None], module: "LightningModule", name: str, value: object, *args: object, **kwargs: object
) -> None:
    original(module, name, value, *args, **kwargs)
    results: Any = module._trainer and module._trainer._results
    for metric, old_updates in getattr(results, "_metrics", ()):
        if value is metric._forward_cache or value is metric._computed:
            for result in results.values():
                if result.meta.name == name:
                    _check_result(result, metric, value is metric._forward_cache, old_updates)


def _check_result(result: Any, metric: Any, is_of_batch: bool, old_updates: int) -> None:
    meta = result.meta
    if is_of_batch:
        if meta.on_epoch and meta.is_mean_reduction and not _is_mean_of_samples(metric):
            _report(
                f"batches {meta.name}",
                f"{_describe(result)} is the mean of each batch's {type(metric).__name__}, which is not that of the"
                " epoch. Update the metric, and log the metric itself.",
            )
    # A value that is logged in a step may cover the last so many steps, whichever epoch they are in.
    elif old_updates and "epoch_end" in meta.fx and not _is_meant_to_run_on(metric, "train" in meta.fx):
        _report(
            f"reset {meta.name}",
            f"{_describe(result)} has the data of earlier epochs in it, since its metric is never reset. Call"
            " reset() after compute(), or log the metric itself.",
        )


def _is_mean_of_samples(metric: Any) -> bool:
    """Whether the mean of its batches' values is the epoch's value."""
    if nested.is_a(metric, "MulticlassAccuracy", "MultilabelAccuracy"):
        return metric.average == "micro"
    if nested.is_a(metric, "MeanSquaredError"):
        return metric.squared
    return nested.is_a(metric, "BinaryAccuracy", "MeanAbsoluteError", "MeanMetric")


def _is_meant_to_run_on(metric: Any, is_training: bool) -> bool:
    """A best value so far is, and so is a count of what training has seen. A score says which way is better."""
    return nested.is_a(metric, "MaxMetric", "MinMetric", "Running") or (is_training and metric.higher_is_better is None)


@patches.wrap(TRAINERS, _EPOCH_END, why="No hook shows the order of sync_dist keys, or a sampler's repeats.")
def _check_epoch(original: Callable[..., None], connector: Any) -> None:
    original(connector)
    trainer = connector.trainer
    synced = [
        one
        for one in trainer._results.values()
        if one.is_tensor and one.meta.sync.should and not one.meta.sync.rank_zero_only
    ]
    for level in ("on_step", "on_epoch"):
        keys = [(one.meta.name, _describe(one)) for one in synced if getattr(one.meta, level)]
        loop.tell("on_key_order", f"{trainer.state.stage} {level}", keys)
    if trainer.validating and trainer.state.fn == "fit":
        validation = trainer.fit_loop.epoch_loop.val_loop
        for loader, batches in zip(validation._combined_loader.flattened, validation._max_batches, strict=False):
            _check_sampler(loader, batches)


@process_warnings.warn_on_error("count the sampler's repeats")
def _check_sampler(loader: Any, batches: float) -> None:
    loader = getattr(loader, "_loader", loader)  # XLA's wrapper
    sampler: Any = getattr(getattr(loader, "batch_sampler", None) or loader, "sampler", None)
    if isinstance(sampler, DistributedSampler) and batches >= len(loader) and not loader.drop_last:
        repeats = sampler.total_size - len(sampler.dataset)  # type: ignore[arg-type]
        if repeats >= sampler.total_size / 100:
            _report(
                "repeated samples",
                f"{repeats} of the {sampler.total_size} samples of each validation are repeats, with which the sampler"
                f" fills the last batch of {sampler.num_replicas} ranks. They count twice in each value. Make the"
                " dataset's length a multiple of the ranks, or validate the chosen checkpoint on one device.",
            )


def key_order_finding(by_rank: dict[int, dict[str, list[tuple[str, str]]]]) -> str | None:
    """Compare the ranks' facts, and name the first two keys that Lightning has reduced together."""
    firsts: dict[tuple[str, int], tuple[int, str, str]] = {}
    for rank, orders in by_rank.items():
        for level, keys in orders.items():
            for position, (key, described) in enumerate(keys):
                first, its_key, its_described = firsts.setdefault((level, position), (rank, key, described))
                if key != its_key:
                    return (
                        f"Rank {first}'s {its_described} is reduced together with rank {rank}'s {key!r}, since"
                        " sync_dist pairs values by their order and not by their keys. Log the same keys in the same"
                        " order on every rank."
                    )
    return None
