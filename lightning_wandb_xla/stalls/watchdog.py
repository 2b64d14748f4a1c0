"""The process that reports a host's stalls. It is a process, since a stuck rank may hold the GIL.

Guaranteed: a host has one at a time for each logger; it ends when its ranks have; it never stops or changes the job;
it keeps its last few reports; it never imports torch, and wandb only to show a report. Not guaranteed: that a report
reaches a run whose service is stuck.
"""

import functools
import json
import os
import time
from typing import TYPE_CHECKING

from lightning_wandb_xla.job.job import Job
from lightning_wandb_xla.stalls import heartbeat, stacks, verdict
from lightning_wandb_xla.stalls.heartbeat import Heartbeat
from lightning_wandb_xla.stalls.pauses import Pauses
from lightning_wandb_xla.stalls.verdict import RankLocation
from lightning_wandb_xla.util import process, redact, threads
from lightning_wandb_xla.util.frames import Frame
from lightning_wandb_xla.util.log import process_warnings, say
from lightning_wandb_xla.util.timeouts import timeouts

if TYPE_CHECKING:
    from lightning_wandb_xla.client.arguments import InitArguments

KEPT_REPORTS, MOST_CHARACTERS = 5, 100_000
#: A file that is in the shared folder while a report is on its way.
BUSY = "watchdog-busy"
#: If a look has taken this many seconds, the watchdog was suspended along with the job.
_SUSPENDED = 2.0


def watch(path: str, timeout: float, init: "InitArguments", secrets: list[str]) -> None:
    """Watch the job of this shared folder until it has no heartbeat. ``init`` is for ``wandb.init``."""
    redact.remember(secrets)
    job = Job(path, process_warnings)
    pauses = Pauses(timeout, functools.partial(_locate, job))
    slept_at = time.monotonic()
    for beats in iter(lambda: heartbeat.read(job.folder.path), []):
        now = time.monotonic()
        if now > slept_at + _SUSPENDED or any(process.is_suspended(beat.pid) for beat in beats):
            pauses.excuse(now)
        with process_warnings.warn_on_error("report a stall"):
            stall = pauses.look(now, beats)
            if stall:
                job.folder.write(BUSY)
                _report(job, init, *stall, beats[0].world_size or len(beats))
        job.folder.remove(BUSY)
        slept_at = time.monotonic()
        time.sleep(0.25)


def _locate(job: Job, beats: list[Heartbeat]) -> list[RankLocation]:
    """Give each process the time to push its stacks anew, and return where each rank is."""
    now = time.monotonic()
    path = job.folder.path

    def silent_processes() -> set[int]:
        return {beat.pid for beat in heartbeat.read(path) if beat.ticked_at < now}

    threads.poll(lambda: not silent_processes(), timeouts.stack)
    silent = silent_processes()
    found = []
    pushed = {
        (status.pid, (status.rank or [heartbeat.STARTING])[0]): status.facts.get(heartbeat.STACK)
        for status in job.mirror.statuses() + job.local_statuses()
    }
    for beat in sorted(beats + heartbeat.of_other_hosts(job)):
        pid_holding_gil = beat.pid if beat.pid in silent else None
        frames = stacks.dump(path, beat.pid, beat.thread) if pid_holding_gil else pushed.get((beat.pid, beat.rank))
        stack = tuple(map(Frame._make, frames or ()))
        # A process that is silent cannot say that its compile has ended.
        found.append(
            RankLocation(
                beat.rank, beat.step, beat.position, stack, beat.is_compiling and not pid_holding_gil, pid_holding_gil
            )
        )
    return found


def _report(job: Job, init: "InitArguments", idle: float, ranks: list[RankLocation], world_size: int) -> None:
    when = time.strftime(f"No step had ended for {idle:.0f} s at %Y-%m-%d %H:%M:%S %Z.")
    if ranks[0].rank == heartbeat.STARTING:
        first_line = verdict.before_start(ranks, heartbeat.arrivals(job))
    else:
        first_line = verdict.verdict(ranks, world_size)
    text = redact.hide(verdict.report(first_line, when, ranks))[:MOST_CHARACTERS]
    reports = [text, *(job.folder.read("stalls") or [])][:KEPT_REPORTS]
    job.folder.write("stalls", reports)
    say(f"Stalled: {first_line}. {when}")
    # The main run has this host's stacks, unless native code has kept a process from pushing its own.
    is_heard = any(status.is_mirrored and status.facts.get(heartbeat.PROGRESS) for status in job.running())
    if not is_heard or any(one.pid_holding_gil for one in ranks):
        task = threads.run_in_thread("report a stall", lambda: _show(job, init, first_line, "\n\n".join(reports)))
        threads.wait(task, timeouts.stall_report)


def _show(job: Job, init: "InitArguments", first_line: str, text: str) -> None:
    """Show a report on the run that this host has open, or else on a new one of the host's own."""
    from lightning_wandb_xla.client import annotate, opening
    from lightning_wandb_xla.client import run as wandb_run

    discovery = job.main_run if job.main_run.is_on_this_host() else job.host_run
    info, main_info = discovery.info(), job.main_run.info()
    run = info and opening.attach(info, None, init)
    if main_info and not info:
        host = job.running()[0].rank.node_rank  # type: ignore[union-attr]
        run = opening.create(opening.host_run_arguments(main_info, host, init, "stall"), None, True)
    if run:
        annotate.save_file(run, "stall.txt", text)
        annotate.add_tag(run, discovery, "stalled")
        annotate.alert(run, "The job has stalled", first_line)
        if info:
            wandb_run.acknowledge(run)
        else:
            run.finish()


if __name__ == "__main__":
    watch(*json.loads(input()))
    os._exit(0)  # wandb's exit handlers could wait for the server
