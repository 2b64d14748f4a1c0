"""``log_model``: uploads checkpoints as artifacts, each once, from whichever process gets to it.

The writer posts each checkpoint in the shared folder as it is saved, so that the launcher can upload it if the writer
dies. A checkpoint that is saved asynchronously may not exist until some time after it was posted.
"""

import functools
import itertools
import os
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import wandb
from fsspec.core import url_to_fs

from lightning_wandb_xla import deadline
from lightning_wandb_xla.features.base import Feature
from lightning_wandb_xla.features.channel import Channel
from lightning_wandb_xla.job import notes
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.connection import Connection

Checkpoint = dict[str, Any]  # its path, name, aliases, metadata and policy
_EXTRAS = ". For gs:// and s3://, wandb needs its extra: pip install 'wandb[gcp]' or 'wandb[aws]'."


class UploadCheckpoints(Feature):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._missing: dict[str, Checkpoint] = {}  # due now, but not yet on disk
        self._failed: dict[str, Checkpoint] = {}  # tried again as a stage ends, and as the run does
        self._lock = threading.RLock()
        self._looking: Future[None] | None = None

    def on_checkpoints(self, source: str, checkpoints: list[Checkpoint], are_due: bool) -> None:
        with self._lock:
            self.channel.folder.post(notes.CHECKPOINTS, {**self._note(notes.CHECKPOINTS), source: checkpoints})
        if are_due:
            self._upload(checkpoints)

    def on_tick(self) -> None:
        """Look for the missing ones in a thread of its own, so that a long upload holds up no other feature."""
        if self._missing and (self._looking is None or self._looking.done()):
            self._looking = deadline.start(lambda: self._upload([]))

    def on_core_end(self, core: Core, error: BaseException | None) -> None:
        if self.channel.is_written_by(core):
            self._upload_all()

    def on_stage_end(self, had_workers: bool) -> None:
        if had_workers:
            self.before_last_flush()

    def before_last_flush(self) -> None:
        """Upload the rest, and warn of those that are missing: they will not appear any more."""
        with self._lock:
            self._upload_all()
            missing, self._missing = self._missing, {}
            for path in missing:
                self.channel.folder.post(notes.UPLOADED, {**self._note(notes.UPLOADED), path: []})
                self.channel.once(path, f"log_model did not upload {path}: it cannot be found")

    def _note(self, name: str) -> dict[str, Any]:
        return self.channel.folder.read(name) or {}

    def _upload_all(self) -> None:
        with self._lock:
            failed, self._failed = self._failed, {}
            self._upload([*failed.values(), *itertools.chain(*self._note(notes.CHECKPOINTS).values())])

    def _upload(self, checkpoints: list[Checkpoint]) -> None:
        """Upload those that are new or have changed, and any that were missing before."""
        connection = self.channel.connection
        if connection is None or connection.run is None or connection.handle.service is None:
            return
        with self._lock:
            due, self._missing = {**self._missing, **{one["path"]: one for one in checkpoints}}, {}
            done = self._note(notes.UPLOADED)
            for stamp, path in sorted((_stamp(path), path) for path in due):
                if not stamp and path not in done:
                    self._missing[path] = due[path]
                elif stamp and stamp != done.get(path) and self._send(connection, due[path]):
                    done = {**done, path: stamp}
                    self.channel.folder.post(notes.UPLOADED, done)

    def _send(self, connection: Connection, checkpoint: Checkpoint) -> bool:
        path = checkpoint["path"]
        try:
            if connection.is_dead:
                raise OSError("wandb's service has died")
            connection.call(functools.partial(_log, connection.run, checkpoint))
            return True
        except Exception as error:
            self._failed[path] = checkpoint
            self.channel.once(path, f"log_model did not upload {path}: {error}{_EXTRAS if _is_remote(path) else ''}")
            return False


def _is_remote(path: str) -> bool:
    return "://" in path.removeprefix("file://")


def _stamp(path: str) -> list[Any]:
    """Return a value that changes when the checkpoint is written, and is empty if there is none. Older sorts first."""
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
