"""Uploads checkpoints as artifacts, each once, whichever process of the writer's host gets to it.

The writer posts each checkpoint on the board as it is saved, so that the launcher can upload it if the writer dies.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wandb
from fsspec.core import url_to_fs

if TYPE_CHECKING:
    from lightning_wandb_xla.run.session import Session


def post(session: "Session", source: str, checkpoints: list[dict[str, Any]]) -> None:
    """Say what one checkpoint callback wants uploaded now: path, name, aliases, metadata and policy of each."""
    session.board.post("models", {**(session.board.read("models") or {}), source: checkpoints})


def upload(session: "Session", final: bool) -> None:
    """``final``: a checkpoint that does not exist by now never will."""
    link = session.link
    if link is None or link.run is None or link.handle.service is None:
        return
    with session.board.lock:
        done = session.board.read("uploaded") or {}
        due = [one for checkpoints in (session.board.read("models") or {}).values() for one in checkpoints]
        for stamp, checkpoint in sorted(((_stamp(one["path"]), one) for one in due), key=lambda pair: pair[0] or ()):
            path = checkpoint["path"]
            if stamp is None and not (final and path not in done) or stamp is not None and done.get(path) == stamp:
                continue
            done[path] = stamp
            try:
                if stamp is None or link.dead:
                    raise OSError("wandb's service has died" if link.dead else "it cannot be found")
                link.run.log_artifact(_artifact(checkpoint), aliases=checkpoint["aliases"])
            except Exception as error:
                session.once(path, f"log_model did not upload {path}: {error}")
            session.board.post("uploaded", done)


def _is_remote(path: str) -> bool:
    return "://" in path.removeprefix("file://")


def _stamp(path: str) -> list[Any] | None:
    """Changes when the checkpoint is written again. Local ones sort by age."""
    try:
        if _is_remote(path):
            fs, inner = url_to_fs(path)
            return [0, fs.ukey(inner)]
        local = Path(path.removeprefix("file://"))
        files = [file for file in local.rglob("*") if file.is_file()] if local.is_dir() else [local]
        return [max(file.stat().st_mtime_ns for file in files), ""]
    except Exception:  # each fsspec backend has errors of its own
        return None


def _artifact(checkpoint: dict[str, Any]) -> wandb.Artifact:
    artifact = wandb.Artifact(name=checkpoint["name"], type="model", metadata=checkpoint["metadata"])
    path = checkpoint["path"].removeprefix("file://")
    if _is_remote(path):
        artifact.add_reference(path, name="model.ckpt", checksum=False)
    elif os.path.isdir(path):
        artifact.add_dir(path, name="model.ckpt", policy=checkpoint["policy"])
    else:
        artifact.add_file(path, name="model.ckpt", policy=checkpoint["policy"])
    return artifact
