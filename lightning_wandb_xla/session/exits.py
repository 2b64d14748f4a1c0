"""What happens to this process's runs when it exits, gets SIGTERM or forks, and when a rank lets go of the others."""

import atexit
import functools
import itertools
import multiprocessing
import multiprocessing.popen_fork
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_wandb_xla import rank as ranks
from lightning_wandb_xla.client import finish, service
from lightning_wandb_xla.job import folder, outcome
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.job.store import restart_count
from lightning_wandb_xla.session import current, failures, shutdown
from lightning_wandb_xla.session.lifecycle import Owner
from lightning_wandb_xla.session.registry import registry
from lightning_wandb_xla.util import frames, process, threads
from lightning_wandb_xla.util.log import process_warnings
from lightning_wandb_xla.util.patch import Patches
from lightning_wandb_xla.util.timeouts import timeouts

if TYPE_CHECKING:
    from lightning_wandb_xla.session.session import Session

_STOPPED = "it got SIGTERM before all ranks had connected. Another has probably died in its set-up: see their output."
patches, group_patches, worker_patches = Patches(), Patches(), Patches()
#: The service before whose exit handler ours runs, and whether a child has its own.
_armed: dict[str, object] = {}


def arm() -> None:
    """Make sure that we hear of this process's end, and before wandb does, which may just have started its service."""
    if _armed.get("service", ()) != service.address():
        _armed["service"] = service.address()
        atexit.unregister(_at_exit_unless_wandb_follows)
        atexit.register(_at_exit_unless_wandb_follows)
    if process.is_child() and not process.is_importing_main() and "child" not in _armed:
        _armed["child"] = True
        process.at_child_exit(_at_exit)
    if not ranks.is_helper_process():
        shutdown.install(_on_sigterm)


# The process's exit


def _at_exit_unless_wandb_follows() -> None:
    """End the runs, unless wandb's own exit handler will. The script's handlers can log until then."""
    if not registry.active or not service.is_ours():
        _at_exit()


@patches.wrap(
    "wandb",
    "sdk.lib.service.service_connection:ServiceConnection.teardown",
    why="A run must end after the script's own exit handlers, and before wandb's.",
)
def _before_wandbs_exit(original: Callable[..., object], connection: object, *args: object, **kwargs: object) -> object:
    if connection is service.connection():  # wandb.teardown() has let go of it by now
        _at_exit()
        if connection is not service.connection():  # it was stuck, and we have ended it
            return None
    return original(connection, *args, **kwargs)


def _at_exit() -> None:
    error, latest = sys.exc_info()[1] or process.uncaught_error(), registry.latest
    given_code = 0 if process.is_interactive() else service.script_exit_code()
    script_code = given_code or int(failures.is_failure(error))
    with shutdown.uninterrupted():
        for session in registry.active:
            with session.warnings.warn_on_error("compute the last rows"):
                session.leave(error if session is latest else None)
            session.place.exit()
            exit_code = session.postponed_exit_code
            # The script's failure is that of the run that it was working on, and not of the folds before it.
            is_other_fold = session.is_superseded or (latest not in (None, session) and session.is_used)
            is_echo_of_preemption = error is not None and session.job.outcome().is_cut_short
            if script_code and not (exit_code or is_other_fold or is_echo_of_preemption):
                exit_code = script_code
            if session.lifecycle.owner is Owner.THIS_PROCESS:
                session.end_run(exit_code)
            else:
                session.report_lost_rows(is_last=True)
            session.job.mirror.close()
        finish.drop_abandoned(script_code)
        folder.remove_own_folders()


# SIGTERM. All of this runs in the shutdown thread, or in threads that it waits for with a deadline.


def _on_sigterm(is_fatal: bool) -> None:
    main_stack = frames.stack_of(frames.innermost_of(threading.main_thread().ident or 0))
    if is_fatal and _is_idle_pool_worker(main_stack):
        return _at_exit()
    sessions = registry.active
    is_connecting = any(frame.name == "init_process_group" for frame in main_stack)
    _for_each(sessions, "save the rows", lambda session: _save(session, is_connecting), timeouts.sigterm_flush)
    if is_fatal:
        shutdown.stop_workers(multiprocessing.active_children())
        _for_each(sessions, "finish the run", _end_run, timeouts.sigterm_finish + 2)
        finish.drop_abandoned(shutdown.TERMINATED, limit=1)
        folder.remove_own_folders()


def _is_idle_pool_worker(stack: frames.Stack) -> bool:
    """Whether this is a pool's worker that has no task. The pool ends those with SIGTERM, which is no preemption."""
    if process.started_by() != "multiprocessing.pool":
        return False
    for callee, caller in itertools.pairwise(stack):
        if caller.name == "worker" and caller.file.endswith("multiprocessing/pool.py"):
            return callee.is_ours or callee.file.endswith(("multiprocessing/queues.py", "multiprocessing/util.py"))
    return True


def _for_each(sessions: tuple["Session", ...], what: str, work: Callable[["Session"], None], seconds: float) -> None:
    """Do the work for all sessions at the same time, so that one deadline covers them."""
    tasks = [threads.run_in_thread(what, functools.partial(work, session)) for session in sessions]
    threads.poll(lambda: all(task.done() for task in tasks), seconds)


def _save(session: "Session", is_connecting: bool) -> None:
    rank, job = session.rank(), session.job
    is_restart = restart_count() != "0" and ranks.has_world_size_variable()
    # Until the ranks have met, one of them can die without a word to the others. Its launcher then stops them.
    if is_connecting or (is_restart and rank is None and not job.running()):
        cause = Cause(outcome.ERROR, f"{failures.name_of(rank)}: {_STOPPED}")
    else:
        cause = Cause(outcome.SIGTERM if session.lifecycle.ends_here else outcome.WORKER_SIGTERM)
    if not session.is_superseded:
        job.add_cause(rank, cause)
    if session.lifecycle.ends_here:
        session.show_failures()
    session.flush(of_every_rank=True)


def _end_run(session: "Session") -> None:
    if not session.lifecycle.ends_here:
        return session.report_lost_rows(is_last=True)
    judged = session.job.outcome()
    has_failed_first = any(_STOPPED not in cause.line for cause in judged.failures[:1]) and not judged.is_preempted
    exit_code = None if session.is_superseded or has_failed_first else shutdown.TERMINATED
    session.end_run(exit_code, timeouts.sigterm_finish)


# Ranks that leave


@group_patches.wrap(
    "torch.distributed",
    ":destroy_process_group",
    why="It takes the store away, and makes the other ranks fail, before an error in the script has reached us.",
)
def _destroy_process_group(original: Callable[[object], None], group: object = None) -> None:
    uncaught = process.uncaught_error()
    error = uncaught or sys.exc_info()[1]  # in Lightning's exit handler, or in a `finally` block
    for session in registry.active:
        rank = session.rank()
        if group is None and session.job.mirror.reaches(rank):
            with session.warnings.warn_on_error("leave the process group's store"):
                if failures.is_failure(error) and session is registry.latest:
                    cause = failures.cause_of(rank, error)
                    if uncaught:
                        session.job.add_cause(rank, cause)
                    elif cause.kind == outcome.ERROR:  # the script may yet catch it
                        session.job.add_cause(rank, cause._replace(kind=outcome.UNWINDING))
                session.job.sync(rank, blocking=True)
    original(group)


@worker_patches.wrap(
    "multiprocessing.popen_fork", ":Popen.poll", why="A launcher does not say which signal has killed a worker."
)
def _poll(original: Callable[..., int | None], child: Any, flag: int = os.WNOHANG) -> int | None:
    code = original(child, flag)
    if code and code < 0:
        for session in registry.active:
            session.job.note_signal(child.pid, -code)
    return code


def _on_thread_exit(error: BaseException | None) -> None:
    rank = ranks.thread_rank()
    joined = [session for session in registry.active if rank in session.place.running]
    if joined:
        failures.announce(rank, error)
    for session in joined:
        with session.warnings.warn_on_error("compute the last rows"):
            session.leave(error)


def _after_fork() -> None:
    _armed.clear()
    registry.forget_housekeeper()
    if registry.known:
        ranks.note_fork()
    had_runs = bool(registry.active)
    for session in list(registry.known):
        session.begin_in_forked_child()
    if had_runs:
        with process_warnings.warn_on_error("let go of the parent's wandb"):  # a DataLoader's worker can do without
            service.disarm_after_fork()
        current.follow()


ranks.on_thread_exit.append(_on_thread_exit)
threads.in_forked_child(_after_fork)
