"""Reads a checkpoint callback's state for ``log_model``."""

import os
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint

_SETTINGS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only", "_every_n_train_steps")


def describe(callback: "ModelCheckpoint", name: str, policy: str) -> list[dict[str, object]]:
    """Return each checkpoint that the callback keeps now, with the stock logger's aliases and metadata."""
    best = getattr(callback, "best_model_path", "")
    given = {name: getattr(callback, name) for name in _SETTINGS if hasattr(callback, name)}
    settings = {callback.__class__.__name__: given}
    return [
        {
            "path": path if "://" in path else os.path.abspath(path),
            "name": name,
            "policy": policy,
            "aliases": ["latest", "best"] if path == best else ["latest"],
            "metadata": {"score": _number(score), "original_filename": os.path.basename(path), **settings},
        }
        for path, score in _scores(callback).items()
    ]


def times(callback: "ModelCheckpoint") -> dict[str, float]:
    """Return when each of the callback's local files was last written."""
    return {path: os.path.getmtime(path) for path in _scores(callback) if os.path.isfile(path)}


def _scores(callback: "ModelCheckpoint") -> dict[str, object]:
    scores = {
        getattr(callback, "last_model_path", ""): getattr(callback, "current_score", None),
        getattr(callback, "best_model_path", ""): getattr(callback, "best_model_score", None),
        **getattr(callback, "best_k_models", {}),
    }
    return {path: score for path, score in scores.items() if path}


def _number(score: object) -> object:
    if not isinstance(score, Tensor):
        return score
    if score.device.type == "xla":
        from lightning_wandb_xla.xla import api

        if not api.is_computed(score):  # the writer is alone here
            return None
    return score.item()
