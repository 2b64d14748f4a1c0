"""``log_model``: uploads checkpoints as artifacts, each once, from whichever process gets to it.

The writer lists each checkpoint in the shared folder as it is saved, so that the main process can upload it if the
writer dies. A checkpoint that is saved asynchronously may not exist until some time after it was listed.
"""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs

from lightning_wandb_xla.client import annotate
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.session.plugins import Plugin, Workers
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.util import threads
from lightning_wandb_xla.util.timeouts import timeouts

#: Its path, name, aliases, metadata and policy.
Checkpoint = dict[str, Any]
#: Files in the shared folder: the checkpoints that each callback keeps, and each path's uploaded version.
_KEPT, _DONE = "checkpoints-kept", "checkpoints-done"
_EXTRAS = ". For gs:// and s3://, wandb needs its extra: pip install 'wandb[gcp]' or 'wandb[aws]'."


class UploadCheckpoints(Plugin):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._folder = session.job.folder
        #: Due now, but not yet on disk. While there is one, a thread looks for it.
        self._missing: dict[str, Checkpoint] = {}
        #: Tried again as a stage ends, and as the run does, even if their callback lists them no more.
        self._failed: dict[str, Checkpoint] = {}
        self._is_looking = False
        #: It is held across an upload, so that the run cannot end during one.
        self._lock = threads.new_lock()

    def report(self, source: str, checkpoints: list[Checkpoint], are_due: bool) -> None:
        """Note what one of the writer's callbacks keeps now. Unless they ``are_due``, the stage's end uploads them."""
        with self.session.warnings.warn_on_error("upload a checkpoint"):
            self._put(_KEPT, source, checkpoints)
            if are_due:
                self._upload(checkpoints)

    @contextlib.contextmanager
    def on_rank(self, rank: Rank) -> Iterator[None]:
        yield
        if self.session.writes_for_host(rank):
            self._upload_all()

    @contextlib.contextmanager
    def on_launch(self, workers: Workers | None) -> Iterator[None]:
        yield
        if workers:
            self.on_finish(None)

    def on_finish(self, client: RunClient | None) -> None:
        """Upload the rest, and warn of those that are missing: they will not appear any more."""
        with self._lock:
            self._upload_all()
            while self._missing:
                path, _ = self._missing.popitem()
                self._put(_DONE, path, [])
                self._warn(path, "it cannot be found")

    def _upload_all(self) -> None:
        self._upload(itertools.chain(self._failed.values(), *self._read(_KEPT).values()))

    def _upload(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Upload those that are new or have changed, and any that were missing before."""
        client = self.session.host_client
        if not (client and client.run and client.info.service):
            return
        with self._lock:
            due, self._missing = self._missing | {one["path"]: one for one in checkpoints}, {}
            done = self._read(_DONE)
            for version, path in sorted((_version(path), path) for path in due):
                if not version and path not in done:
                    self._missing[path] = due[path]
                elif version and version != done.get(path):
                    self._send(client, due[path], version)
            if self._missing and not self._is_looking:
                self._is_looking = True
                threads.run_in_thread("upload a checkpoint", self._look_again)

    def _look_again(self) -> None:
        time.sleep(timeouts.tick)
        self._is_looking = False
        self._upload([])

    def _send(self, client: RunClient, checkpoint: Checkpoint, version: list[int | str]) -> None:
        path = checkpoint["path"]
        try:
            if client.is_dead:
                raise OSError("wandb's service has died")
            client.call(lambda run: annotate.log_checkpoint(run, checkpoint))
            self._put(_DONE, path, version)
        except Exception as error:
            self._failed[path] = checkpoint
            self._warn(path, f"{error}{_EXTRAS * _is_remote(path)}")

    def _warn(self, path: str, reason: str) -> None:
        self.session.warnings.warn_once(path, f"log_model did not upload {path}: {reason}")

    def _read(self, name: str) -> dict[str, Any]:
        return self._folder.read(name) or {}

    def _put(self, name: str, key: str, value: object) -> None:
        self._folder.write(name, {**self._read(name), key: value})


def _is_remote(path: str) -> bool:
    return "://" in path.removeprefix("file://")


def _version(path: str) -> list[int | str]:
    """Return a value that changes when the checkpoint is written, and is empty if there is none. Older sorts first."""
    try:
        if _is_remote(path):
            files, inner = url_to_fs(path)
            return [0, str(files.ukey(inner))]
        local = Path(path.removeprefix("file://"))
        return [max(one.stat().st_mtime_ns for one in (local, *local.rglob("*")) if one.is_file())]
    except Exception:  # each fsspec backend has errors of its own
        return []
