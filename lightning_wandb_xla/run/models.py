"""Uploads checkpoints as artifacts, each once, whichever process of the writer's host gets to it.

The writer posts each checkpoint in the shared folder as it is saved, so that the launcher can upload it if the writer
dies. A checkpoint that is saved asynchronously may not exist until some time after it was posted.
"""

import functools
import os
import threading
from pathlib import Path
from typing import Any

import wandb
from fsspec.core import url_to_fs

from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.run.connection import Connection

Checkpoint = dict[str, Any]  # its path, name, aliases, metadata and policy
_EXTRAS = ". For gs:// and s3://, wandb needs its extra: pip install 'wandb[gcp]' or 'wandb[aws]'."


class Uploads:
    def __init__(self, folder: SharedFolder, once: Once) -> None:
        self._folder, self._once = folder, once
        self._late: dict[str, Checkpoint] = {}  # due now, but not yet on disk
        self._lock = threading.RLock()

    def post(self, source: str, checkpoints: list[Checkpoint]) -> None:
        """Say what one checkpoint callback keeps now. They are due when the stage ends."""
        with self._lock:
            self._folder.post("models", {**(self._folder.read("models") or {}), source: checkpoints})

    def upload(self, connection: Connection, checkpoints: list[Checkpoint]) -> None:
        """These, and any that were late."""
        if connection.run is None or connection.handle.service is None:
            return
        with self._lock:
            due, self._late = {**self._late, **{one["path"]: one for one in checkpoints}}, {}
            done = dict(self._folder.read("uploaded") or {}) if due else {}
            for stamp, path in sorted((_stamp(path), path) for path in due):
                if not stamp and path not in done:
                    self._late[path] = due[path]
                elif stamp and stamp != done.get(path):
                    self._send(connection, due[path])
                    done[path] = stamp
                    self._folder.post("uploaded", done)

    def upload_all(self, connection: Connection, final: bool) -> None:
        """``final``: a checkpoint that does not exist by now never will."""
        with self._lock:
            self.upload(connection, [one for kept in (self._folder.read("models") or {}).values() for one in kept])
            if final and self._late:
                paths, self._late = list(self._late), {}
                self._folder.post("uploaded", {**(self._folder.read("uploaded") or {}), **dict.fromkeys(paths, [])})
                for path in paths:
                    self._once(path, f"log_model did not upload {path}: it cannot be found")

    def _send(self, connection: Connection, checkpoint: Checkpoint) -> None:
        path = checkpoint["path"]
        try:
            if connection.is_dead:
                raise OSError("wandb's service has died")
            connection.call(functools.partial(_log, connection.run, checkpoint))
        except Exception as error:
            self._once(path, f"log_model did not upload {path}: {error}{_EXTRAS if _is_remote(path) else ''}")


def _is_remote(path: str) -> bool:
    return "://" in path.removeprefix("file://")


def _stamp(path: str) -> list[Any]:
    """Changes when the checkpoint is written again, and is empty if there is none. Local ones sort by age."""
    try:
        if _is_remote(path):
            fs, inner = url_to_fs(path)
            return [0, str(fs.ukey(inner))]
        local = Path(path.removeprefix("file://"))
        files = [file for file in local.rglob("*") if file.is_file()] if local.is_dir() else [local]
        return [max(file.stat().st_mtime_ns for file in files), ""]
    except Exception:  # each fsspec backend has errors of its own
        return []


def _log(run: Any, checkpoint: Checkpoint) -> None:
    artifact = wandb.Artifact(name=checkpoint["name"], type="model", metadata=checkpoint["metadata"])
    path = checkpoint["path"].removeprefix("file://")
    if _is_remote(path):
        artifact.add_reference(path, name="model.ckpt", checksum=False)
    elif os.path.isdir(path):
        artifact.add_dir(path, name="model.ckpt", policy=checkpoint["policy"])
    else:
        artifact.add_file(path, name="model.ckpt", policy=checkpoint["policy"])
    run.log_artifact(artifact, aliases=checkpoint["aliases"])
