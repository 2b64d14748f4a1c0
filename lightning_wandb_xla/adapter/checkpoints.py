"""Reads a checkpoint callback's state for ``log_model``."""

import os
from typing import Any

from torch import Tensor

from lightning_wandb_xla.upstream import lightning, xla, xla_tensors


def describe(callback: Any, name: str, policy: str) -> list[dict[str, Any]]:
    """Return each checkpoint that the callback keeps now, with the stock logger's aliases and metadata."""
    best = getattr(callback, "best_model_path", "")
    settings = {callback.__class__.__name__: lightning.checkpoint_settings(callback)}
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


def times(callback: Any) -> dict[str, float]:
    """Return when each of the callback's local files was last written."""
    return {path: os.path.getmtime(path) for path in _scores(callback) if os.path.isfile(path)}


def _scores(callback: Any) -> dict[str, Any]:
    scores = {
        getattr(callback, "last_model_path", ""): getattr(callback, "current_score", None),
        getattr(callback, "best_model_path", ""): getattr(callback, "best_model_score", None),
        **getattr(callback, "best_k_models", {}),
    }
    return {path: score for path, score in scores.items() if path}


def _number(score: Any) -> Any:
    if not isinstance(score, Tensor):
        return score
    return None if xla.holds(score) and not xla_tensors.is_computed(score) else score.item()  # the writer is alone here
