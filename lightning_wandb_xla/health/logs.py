"""Keeps what each rank prints, first in the shared folder and from there in the run's files."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from lightning_wandb_xla.client import annotate
from lightning_wandb_xla.client.client import RunClient
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.rank import Rank, thread_key
from lightning_wandb_xla.session.plugins import Plugin
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.util import console, redact, threads
from lightning_wandb_xla.util.timeouts import timeouts

#: A log that grows past this many bytes is cut to its last half.
LIMIT = 1 << 20
_lock = threads.new_lock()


class KeepLogs(Plugin):
    #: When the logs were last saved, and how many failures the job had then.
    _saved_at = _failures = 0.0

    @contextlib.contextmanager
    def on_rank(self, rank: Rank) -> Iterator[None]:
        session, key, thread, began_at = self.session, thread_key(), threading.get_ident(), time.monotonic()

        def append(text: str) -> None:
            path = session.job.folder.path / f"core-{rank.global_rank}.log"
            with _lock, contextlib.suppress(OSError), path.open("a+b") as file:
                file.write(redact.hide_in_output(text).encode(errors="backslashreplace"))
                if file.tell() > LIMIT:
                    file.seek(-LIMIT // 2, os.SEEK_END)
                    tail = file.read()
                    file.truncate(0)
                    file.write(b"[earlier output was cut]\n" + tail.split(b"\n", 1)[-1])

        def hear(stream: str, text: str) -> None:
            # The output of a trial on another thread is another logger's.
            is_ours = registry.current() is session or (session.stages and threading.get_ident() == thread)
            # A progress bar draws itself again after a carriage return, and would fill the log.
            if is_ours and thread_key() == key and not text.startswith("\r"):
                append(text)

        append("")
        with console.listening(hear):
            yield
        for cause in session.job.own_status(rank).causes:
            if cause.at > began_at:
                append(cause.trace)  # Python prints it only as the process exits

    def on_tick(self, client: RunClient | None) -> None:
        if client:
            failures = len(self.session.job.outcome().failures)
            if failures > self._failures or time.monotonic() > self._saved_at + timeouts.upload_logs:
                self._saved_at, self._failures = time.monotonic(), failures
                self.on_finish(client)

    def on_finish(self, client: RunClient | None) -> None:
        if client:
            client.try_call("save the cores' logs", self._save_changed)

    def _save_changed(self, run: Run) -> None:
        """Both a main process and its writer do this, and the writer may end at any point. So the mark comes last."""
        folder = self.session.job.folder
        for log in folder.path.glob("core-*.log"):
            stamp = f"{log.stat().st_mtime_ns} {log.stat().st_size}"  # two writes may fall in one tick of that clock
            if stamp != folder.read(f"saved-{log.name}"):
                annotate.save_file(run, f"logs/{log.name}", log.read_text(errors="replace"))
                folder.write(f"saved-{log.name}", stamp)
