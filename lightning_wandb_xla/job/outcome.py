"""What a job's errors, deaths and signals add up to: success, a failure or preemption. It is pure logic."""

import re
import signal
from typing import NamedTuple

from lightning_wandb_xla.util import nested

#: An exception that stands for itself.
ERROR = "error"
#: One that was on its way up when the process group was destroyed. The script may yet have caught it.
UNWINDING = "unwinding"
#: A collective has lost a peer, so the cause is probably on another rank.
ECHO = "echo"
#: A process has exited on purpose, or its parent has noticed that it is gone.
EXIT = "exit"
#: A rank's process is gone, and has left no word.
DEATH = "death"
#: The job is being stopped from outside.
SIGTERM = "sigterm"
#: One process is. Launchers also do that to the siblings of a worker that has failed.
WORKER_SIGTERM = "worker's sigterm"

_EXITS = {"SystemExit", "ProcessExitedException", "ProcessRaisedException", "BrokenProcessPool"}
_LOST_PEER = re.compile(
    r"gloo|NCCL|by peer|Broken pipe|Socket closed|TCPStore|Failed to recv|Timed out waiting|Abandoned collective"
    r"|UNAVAILABLE|DEADLINE_EXCEEDED|SLICE_FAILURE|[Cc]oordination [Ss]ervice|killed by signal: Terminated"
)
_HINT = " This may only echo a failure on another host: see the other hosts' runs or output."


class Cause(NamedTuple):
    """An error, a death or a signal that has ended a rank."""

    kind: str
    line: str = ""
    trace: str = ""
    #: When it was noted, by ``time.monotonic``, which the processes of a host share.
    at: float = 0.0

    @property
    def is_signal(self) -> bool:
        return self.kind in (SIGTERM, WORKER_SIGTERM)


class Outcome(NamedTuple):
    #: The likeliest cause comes first.
    failures: list[Cause]
    is_preempted: bool = False
    #: Whether preemption has kept some rank from its end.
    is_cut_short: bool = False

    @property
    def has_ended_early(self) -> bool:
        """Whether some rank has failed or been preempted, so that no one should wait for it."""
        return bool(self.failures) or self.is_cut_short


def death(rank: int, signal_number: int) -> Cause:
    line = f"core {rank}: its process died"
    if signal_number in list(signal.Signals):
        line += f" of {signal.Signals(signal_number).name}"
    if signal_number == signal.SIGKILL:
        line += ", so the host may have run out of memory"
    return Cause(DEATH, line)


def kind_of(error: BaseException, text: str) -> str:
    if nested.is_a(error, *_EXITS):
        return EXIT
    if isinstance(error, RuntimeError) and _LOST_PEER.search(text):
        return ECHO
    return ERROR


def judge(told: list[Cause], own: list[Cause], has_other_hosts: bool, is_settled: bool = True) -> Outcome:
    """Judge what the ranks of all hosts have ``told`` through the store, and this host's ``own``, each in its order.

    Until it ``is_settled``, one worker's SIGTERM may turn out to be the whole job's.
    """
    by_line: dict[str, Cause] = {}
    for cause in [*told, *own]:
        name = cause.line or cause.kind
        if name not in by_line or by_line[name].kind == UNWINDING:
            by_line[name] = cause
    causes = list(by_line.values())
    if all(cause.kind == UNWINDING for cause in causes):
        return Outcome([])
    failures = [cause for cause in causes if not cause.is_signal]
    is_preempted = causes[0].is_signal and any(cause.kind == SIGTERM for cause in causes)
    if is_preempted or (causes[0].is_signal and not is_settled):
        errors = [cause for cause in failures if cause.kind == ERROR]
        return Outcome(errors, is_preempted, is_cut_short=len(errors) < len(failures))
    if failures and failures[0].kind == ECHO:
        # A death that no rank has told of may be the doing of whoever stops the job.
        real = [one for one in failures if one.kind in (ERROR, UNWINDING) or (one.kind == DEATH and one in told)]
        failures = real + [one for one in failures if one not in real]
    # A TPU's runtime ends the other hosts' processes when one host fails.
    may_echo = bool(failures) and (failures[0].kind == ECHO or (failures[0].kind == DEATH and not told))
    if may_echo and has_other_hosts:
        failures[0] = failures[0]._replace(line=f"{failures[0].line.rstrip('.')}.{_HINT}")
    return Outcome(failures)
