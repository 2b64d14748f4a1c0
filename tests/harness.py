"""Starts the scripts in ``jobs/`` as real processes, and collects what they leave behind."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

from lightning_wandb_xla.testing import read_run, read_runs

ROOT = Path(__file__).parent.parent
JOBS = ROOT / "tests" / "jobs"
STEP = "trainer/global_step"


def xla(*values, id=None):
    return pytest.param(*values, marks=pytest.mark.xla, id=id)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def until(condition, seconds=120):
    """Wait for something that another process does."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return result


class Job:
    """A running script. Its output goes to a file, since an orphaned wandb service would hold a pipe open."""

    started = []

    def __init__(self, folder, script, *args, layout=None, hosts=1, first_core=0, env=None, prefix=()):
        self.folder, self._token = Path(folder), uuid.uuid4().hex
        self.folder.mkdir(exist_ok=True)
        self._log, self._notes = (self.folder / f"{self._token}.{kind}" for kind in ("log", "notes"))
        self._notes.touch()
        if layout:
            where = ["--layout", layout, "--hosts", hosts, "--first-core", first_core]
            prefix = ["-m", "lightning_wandb_xla", "emulate", *where]
        command = [sys.executable, *prefix, JOBS / script if str(script).endswith(".py") else script, *args]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env={
                    **os.environ,
                    "JOB_NOTES": str(self._notes),
                    "PYTHONUNBUFFERED": "1",
                    "PYTHONPATH": str(JOBS),
                    **(env or {}),
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        Job.started.append(self)

    def wait(self, code=0, seconds=240):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        found = self.process.returncode
        if found is None:
            self.kill()
        assert found is not None and code in (found, None), f"exit code {found}:\n{self.output[-6000:]}"
        return self

    def processes(self):
        """Everything that the job started and that is still alive, wandb's service included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("JOB_NOTES") == str(self._notes):
                    found.append(process)
        return found

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def warnings(self):
        """What our package said."""
        return re.findall(r"lightning_wandb_xla: (.*)", self.output)

    def notes(self, kind):
        rows = [json.loads(line) for line in self._notes.read_text().splitlines(keepends=True) if line.endswith("\n")]
        return [row for row in rows if row["kind"] == kind]

    def note(self, kind):
        (only,) = self.notes(kind)
        return only

    def await_note(self, kind, count=1):
        until(lambda: len(self.notes(kind)) >= count or self.process.poll() is not None)
        assert len(self.notes(kind)) >= count, self.output[-6000:]
        return self.notes(kind)

    def tell(self, name):
        """Ends the job's ``wait_for(name)``."""
        Path(f"{self._notes}.{name}").touch()

    def run(self, below="."):
        return read_run(self.folder / below)

    @property
    def runs(self):
        return read_runs(self.folder)


def without_times(history):
    return [{key: value for key, value in row.items() if key not in ("_timestamp", "_runtime")} for row in history]
