"""The process that reports a host's stalls. It is a process, since a stuck core may hold the GIL.

Guaranteed: a host has one at a time for each logger; it ends when its cores have; it never stops or changes the job;
it keeps its last few reports. Not guaranteed: that a report reaches a run whose service is stuck.
"""

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.features.monitor import beats, remote, stacks, verdict
from lightning_wandb_xla.features.monitor.pauses import Pauses
from lightning_wandb_xla.features.monitor.verdict import Sighting
from lightning_wandb_xla.job import credentials, notes
from lightning_wandb_xla.job.folder import SharedFolder, is_suspended
from lightning_wandb_xla.job.handle import Handle
from lightning_wandb_xla.notices import Once, say
from lightning_wandb_xla.run import opening, report
from lightning_wandb_xla.run.labels import Labels
from lightning_wandb_xla.upstream import wandb_run

TICK = 0.25
KEPT_REPORTS, MOST_CHARACTERS = 5, 100_000
#: If a tick has taken this many seconds, the watchdog was suspended along with the job.
_LONG_TICK = 2.0
#: How long the end of a run waits for a report that is on its way.
DEADLINE = 15.0


def prepare(folder: SharedFolder, timeout: float, host: int, key: str, init: dict[str, Any]) -> None:
    """Leave the watchdog its instructions. ``key`` is the logger's, by which it finds the credentials."""
    public = credentials.without({name: init[name] for name in init.keys() & opening.SHARED_WITH_COMPANION})
    folder.post(notes.WATCHDOG_PLAN, [timeout, host, key, {**public, "settings": credentials.given_settings(public)}])


def start_unless_running(folder: SharedFolder) -> subprocess.Popen[bytes] | None:
    """Start the watchdog's process if this host has none. It holds a lock until it exits."""
    with (folder.path / notes.WATCHDOG_LOCK).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        # In a session of its own, so that it does not get the job's Ctrl-C.
        return subprocess.Popen(
            [sys.executable, "-m", __name__, folder.path],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "WANDB_SILENT": "true"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


def wait_for_report(folder: SharedFolder) -> None:
    deadline.poll(lambda: not folder.is_readable(notes.WATCHDOG_BUSY), DEADLINE)


class _Watchdog:
    def __init__(self, folder: SharedFolder) -> None:
        self._folder, self._once = folder, Once()
        self._timeout, self._host, key, init = folder.read(notes.WATCHDOG_PLAN)
        self._init = credentials.received(key, init)
        self._run: Any = None

    def watch(self) -> None:
        pauses, slept_at = Pauses(self._timeout, self._ask, say), time.monotonic()
        while found := beats.of_cores(self._folder.path) or beats.read(self._folder.path):
            if (now := time.monotonic()) > slept_at + _LONG_TICK or any(is_suspended(beat.pid) for beat in found):
                pauses.excuse(now)
            with self._once.trying("report a stall"):
                if stall := pauses.look(now, found):
                    self._folder.post(notes.WATCHDOG_BUSY, keep=False)
                    self._report(*stall, world=found[0].world or len(found))
            self._folder.remove(notes.WATCHDOG_BUSY)
            slept_at = time.monotonic()
            time.sleep(TICK)

    def _ask(self, found: list[beats.Beat]) -> list[Sighting]:
        return sorted([*stacks.ask(self._folder, found), *remote.sightings(self._folder)], key=lambda one: one.ordinal)

    def _report(self, idle: float, cores: list[Sighting], world: int) -> None:
        when = f"No step had ended for {idle:.0f} s at {time.strftime('%Y-%m-%d %H:%M:%S %Z')}."
        if cores[0].ordinal == beats.STARTING:
            first_line = verdict.before_start(cores, self._folder.read(notes.ARRIVALS))
        else:
            first_line = verdict.verdict(cores, world)
        text = credentials.hide(verdict.report(first_line, when, cores))[:MOST_CHARACTERS]
        reports = [text, *(self._folder.read(notes.STALLS) or [])][:KEPT_REPORTS]
        self._folder.post(notes.STALLS, reports, keep=False)
        say(f"Stalled: {first_line}. {when}")
        # The main run has this host's stacks, unless native code has kept a process from sending its own.
        is_told = self._folder.has(notes.LINKED) and not self._folder.has(notes.RUN)
        if is_told and all(core.frozen_in is None for core in cores):
            return
        task = deadline.start(lambda: self._show(first_line, "\n\n".join(reports)))
        if deadline.wait(task, DEADLINE):
            task.result()

    def _show(self, first_line: str, text: str) -> None:
        if handle := self._folder.read(notes.RUN) or self._folder.read(notes.COMPANION):
            self._run = self._run or opening.attach(Handle(*handle), None, self._init)
            if self._run is not None:
                labels = Labels(self._folder, self._run)
                labels.take_page_edits()
                report.show_stall(self._run, first_line, text)
                if labels.exchange():
                    wandb_run.send_labels(self._run)
                wandb_run.acknowledge(self._run)
        elif main := self._folder.read(notes.REMOTE_RUN):  # the run is on another host
            run = opening.create_companion(Handle(*main), self._host, self._init, None, "stall")
            report.show_stall(run, first_line, text)
            run.finish()


if __name__ == "__main__":
    if Path(sys.argv[1], notes.WATCHDOG_PLAN).exists():  # else the job has already ended
        _Watchdog(SharedFolder(sys.argv[1])).watch()
    os._exit(0)  # wandb's exit handlers could wait for the server
