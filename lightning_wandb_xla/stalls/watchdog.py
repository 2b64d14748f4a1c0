"""The process that reports a host's stalls. It is a process, since a stuck rank may hold the GIL.

Guaranteed: a host has one at a time for each logger; it ends when its ranks have; it never stops or changes the job;
it keeps its last few reports; it never imports torch, and wandb only to show a report. Not guaranteed: that a report
reaches a run whose service is stuck.
"""

import os
import sys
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
    from lightning_wandb_xla.client.run import Run

KEPT_REPORTS, MOST_CHARACTERS = 5, 100_000
#: Files in the shared folder: its instructions, and one that is there while a report is on its way.
PLAN, BUSY = "watchdog-plan", "watchdog-busy"
#: The seconds between two looks. If that has taken ``_SUSPENDED``, the watchdog was suspended along with the job.
_PERIOD, _SUSPENDED = 0.25, 2.0


class Watchdog:
    def __init__(self, job: Job) -> None:
        self._job, self._folder = job, job.folder
        self._run: Run | None = None

    def watch(self) -> None:
        pauses, slept_at = Pauses(self._folder.read(PLAN)[0], self._locate, say), time.monotonic()
        for beats in iter(lambda: heartbeat.read(self._folder.path), []):
            now = time.monotonic()
            if now > slept_at + _SUSPENDED or any(process.is_suspended(beat.pid) for beat in beats):
                pauses.excuse(now)
            with process_warnings.warn_on_error("report a stall"):
                stall = pauses.look(now, beats)
                if stall:
                    self._folder.write(BUSY)
                    self._report(*stall, beats[0].world_size or len(beats))
            self._folder.remove(BUSY)
            slept_at = time.monotonic()
            time.sleep(_PERIOD)

    def _locate(self, beats: list[Heartbeat]) -> list[RankLocation]:
        """Give each process the time to push its stacks anew, and return where each rank is."""
        now, path = time.monotonic(), self._folder.path

        def silent_processes() -> set[int]:
            return {beat.pid for beat in heartbeat.read(path) if beat.ticked_at < now}

        threads.poll(lambda: not silent_processes(), timeouts.stack)
        silent = silent_processes()
        pushed = {
            (status.pid, *(status.rank or [heartbeat.STARTING])[:1]): status.facts.get(heartbeat.STACK)
            for status in self._job.mirror.statuses() + self._job.local_statuses()
        }
        found = []
        for beat in beats + heartbeat.of_other_hosts(self._job):
            pid_holding_gil = beat.pid if beat.pid in silent else None
            frames = stacks.dump(path, beat.pid, beat.thread) if pid_holding_gil else pushed.get((beat.pid, beat.rank))
            stack = tuple(map(Frame._make, frames or ()))
            found.append(RankLocation(beat.rank, beat.step, beat.position, stack, beat.is_compiling, pid_holding_gil))
        return sorted(found, key=lambda one: one.rank)

    def _report(self, idle: float, ranks: list[RankLocation], world_size: int) -> None:
        when = f"No step had ended for {idle:.0f} s at {time.strftime('%Y-%m-%d %H:%M:%S %Z')}."
        if ranks[0].rank == heartbeat.STARTING:
            first_line = verdict.before_start(ranks, heartbeat.facts(self._job, heartbeat.ARRIVALS))
        else:
            first_line = verdict.verdict(ranks, world_size)
        text = redact.hide(verdict.report(first_line, when, ranks))[:MOST_CHARACTERS]
        reports = [text, *(self._folder.read("stalls") or [])][:KEPT_REPORTS]
        self._folder.write("stalls", reports)
        say(f"Stalled: {first_line}. {when}")
        # The main run has this host's stacks, unless native code has kept a process from pushing its own.
        is_heard = any(status.is_mirrored and status.facts.get(heartbeat.PROGRESS) for status in self._job.running())
        if not is_heard or any(one.pid_holding_gil for one in ranks):
            task = threads.run_in_thread("report a stall", lambda: self._show(first_line, "\n\n".join(reports)))
            threads.wait(task, timeouts.stall_report)

    def _show(self, first_line: str, text: str) -> None:
        """Show a report on the run that this host has open, or else on a new one of the host's own."""
        from lightning_wandb_xla.client import annotate, arguments, opening
        from lightning_wandb_xla.client.client import RunClient

        init = arguments.with_offered_secrets(*self._folder.read(PLAN)[1:])
        main_run = self._job.main_run
        discovery = main_run if main_run.is_on_this_host() else self._job.host_run
        info, main_info = discovery.info(), main_run.info()
        if info:
            run = self._run = self._run or opening.attach(info, None, init)
        else:
            host = max(status.rank.node_rank for status in self._job.local_statuses() if status.rank)
            run = main_info and opening.create(opening.host_run_arguments(main_info, host, init, "stall"), None, True)
        if run:
            annotate.save_file(run, "stall.txt", text)
            annotate.add_tag(run, discovery, "stalled")
            annotate.alert(run, "The job has stalled", first_line)
            if info:
                RunClient(run, info, discovery).acknowledge()
            else:
                run.finish()


if __name__ == "__main__":
    own_job = Job(sys.argv[1], process_warnings)
    if own_job.folder.read(PLAN):  # else the job has already ended
        Watchdog(own_job).watch()
    os._exit(0)  # wandb's exit handlers could wait for the server
