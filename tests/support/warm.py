"""Imports take most of a job's time, so a server makes them once and forks each job.

The server imports nothing of ours, and never starts the XLA runtime. It ends, with its jobs, when its owner does.

A job starts interpreters too: torchrun's ranks, Lightning's ``ddp`` ranks, spawned workers and a pod's hosts. On Linux
these are forked from a ``Spare``, a copy of the job that was made before it ran anything. So they inherit nothing of
the script's, and they are still the job's own children, which it can signal and wait for.
"""

import _posixsubprocess
import builtins
import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

# The first optimizer would import torch._dynamo, and the first fit jsonargparse.
LIBRARIES = ["torch", "torch._dynamo", "lightning", "wandb", "jsonargparse"]
XLA_LIBRARIES = ["torch_xla", "torch_xla.distributed.parallel_loader", "torch_xla.distributed.xla_multiprocessing"]
ID = "JOB_ID"  # 32 characters in the environment, which mark a job and all its descendants
NO_ID = "0" * 32
PR_SET_CHILD_SUBREAPER = 36


class Server:
    """The owner's end. The process starts with the first job. Threads may share it."""

    def __init__(self, libraries, env):
        self._libraries, self._env = libraries, {**env, ID: NO_ID}
        self._lock, self._process, self._asked = threading.Lock(), None, 0

    def _start(self):
        self._connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (open as long as the server runs)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno()), *self._libraries],
                cwd=os.path.dirname(__file__),
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, verb, argument):
        with self._lock:
            if self._process is None:
                self._start()
            self._asked, answered = self._asked + 1, None
            try:
                self._connection.send((self._asked, verb, argument))
                while answered != self._asked:  # a test that timed out may have left its answer unread
                    answered, answer = self._connection.recv()
            except (EOFError, ConnectionError):
                self._log.seek(0)
                raise RuntimeError(f"The warm server has ended:\n{self._log.read()}") from None
            return answer


class Forked:
    """As much of ``subprocess.Popen`` as the tests use. Only the server, as the parent, can learn the exit code."""

    def __init__(self, server, command, cwd, env, log):
        self._server, self.args, self.returncode = server, command, None
        self.pid = server.ask("fork", {"command": command, "cwd": str(cwd), "env": env, "log": str(log)})

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask("poll", self.pid)
        return self.returncode

    def wait(self, timeout=None):
        start = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve(connection):
    """Returns only in a fork, with the job that it is to run."""
    codes = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            number, verb, argument = connection.recv()
            if verb == "poll":
                if codes[argument] is None and (ended := os.waitpid(argument, os.WNOHANG))[0]:
                    codes[argument] = os.waitstatus_to_exitcode(ended[1])
                connection.send((number, codes[argument]))
            elif pid := os.fork():
                codes[pid] = None
            else:
                os.setsid()
                show_id(argument["env"][ID])
                connection.send((number, os.getpid()))  # only now can the owner signal the group, and find the job
                connection.close()
                return argument
    for pid, code in codes.items():
        if code is None:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
    os._exit(0)


class Spare:
    """Stands in for ``fork_exec``, with which both ``subprocess`` and ``multiprocessing`` start a program."""

    def __init__(self, connection, job):
        self._connection, self._lock, self._owner = connection, threading.Lock(), os.getpid()
        self._fork_exec, self._settings = _posixsubprocess.fork_exec, python_settings(job["env"])
        self._scripts = {os.path.abspath(word) for word in job["command"] if word.endswith(".py")}
        os.register_at_fork(after_in_child=connection.close)  # the spare ends when its owner does
        _posixsubprocess.fork_exec = subprocess._fork_exec = self.fork_exec
        subprocess._USE_POSIX_SPAWN = False  # from Python 3.13 on, most calls would take that way

    def _can_run(self, command, env):
        """Any other program, such as our watchdog, might not import the libraries at all."""
        if os.getpid() != self._owner or command[0] != sys.executable or python_settings(env) != self._settings:
            return False
        first, *rest = without_flags(command)
        if first == "-c":
            return rest[1:] == ["--multiprocessing-fork"]
        if first == "-m":
            return rest[0] == "lightning_wandb_xla"
        return os.path.abspath(first) in self._scripts

    def fork_exec(self, *arguments):
        words, _, _, kept, cwd, variables, stdin, _, _, stdout, _, stderr, _, failures, _, leads, *others = arguments
        command = list(map(os.fsdecode, words))
        env = dict(os.environ if variables is None else (os.fsdecode(one).split("=", 1) for one in variables))
        has_preexec_fn = any(map(callable, others))
        if has_preexec_fn or not self._can_run(command, env):
            return self._fork_exec(*arguments)
        files = {number: number if given == -1 else given for number, given in enumerate((stdin, stdout, stderr))}
        files |= {number: number for number in kept if number != failures}
        child = {
            "command": command,
            "cwd": os.path.abspath(cwd or "."),
            "env": env,
            "files": list(files),
            "group": None if leads else os.getpgrp(),
            "parent": os.getpid(),
            "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
            "ignored": [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN],
        }
        with self._lock, adopting_orphans():
            self._connection.send(child)
            for descriptor in files.values():
                send_handle(self._connection, descriptor, None)
            return self._connection.recv()


def python_settings(env):
    return {name: value for name, value in env.items() if name.startswith("PYTHON")}


def without_flags(command):
    """What follows the interpreter. The environment already says what the two flags would."""
    words = command[1:]
    while words[0] in ("-u", "-B"):
        words = words[1:]
    return words


@contextlib.contextmanager
def adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def keep_a_spare(job):
    """Returns what this process is to run: ``job``, or in a fork of the spare a child that the job has asked for."""
    ours, theirs = multiprocessing.Pipe()
    if os.fork():
        theirs.close()
        Spare(ours, job)
        return job
    ours.close()
    show_id(NO_ID)
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # those for the job's group
    with open(os.devnull, "r+") as nothing:
        for number in (0, 1, 2):
            os.dup2(nothing.fileno(), number)
    for number in job.get("files", [])[3:]:  # or the other end of a pipe would not see the job end
        os.close(number)
    return keep_a_spare(serve_children(theirs))


def serve_children(connection):
    """Returns only in a fork. The process in between ends at once, so that the job adopts that fork."""
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            child = connection.recv()
            files = {number: recv_handle(connection) for number in child["files"]}
            reader, writer = multiprocessing.Pipe(duplex=False)
            between = os.fork()
            if between == 0:
                if os.fork():
                    os._exit(0)
                take_place(child)
                writer.send(os.getpid())
                for end in (connection, reader, writer):
                    end.close()
                take_files(files)
                while os.getppid() != child["parent"] and os.path.exists(f"/proc/{child['parent']}"):
                    time.sleep(0.001)
                take_signals(child["blocked"], child["ignored"])
                return child
            writer.close()
            for descriptor in files.values():
                os.close(descriptor)
            os.waitpid(between, 0)
            with reader:
                connection.send(reader.recv())
    os._exit(0)


def take_place(child):
    if child["group"] is None:
        os.setsid()
    else:
        os.setpgid(0, child["group"])
    show_id(child["env"].get(ID, NO_ID))
    move_in(child["cwd"], child["env"])


def take_files(files):
    """Give each descriptor the number that it has in the parent. First move them all out of the way."""
    above = max(*files, *files.values()) + 1
    moved = {number: fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for number, descriptor in files.items()}
    for descriptor in files.values():
        os.close(descriptor)
    for number, descriptor in moved.items():
        os.dup2(descriptor, number)
        os.close(descriptor)


def take_signals(blocked, ignored):
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


@functools.cache
def address_of_id():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    return getenv(ID.encode())


def show_id(value):
    """Other processes see the environment that this one started with, so overwrite the server's id in place."""
    ctypes.memmove(address_of_id(), value.encode(), 32)


def move_in(cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)


def take_terminal(log):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def renew(folders):
    """Make again what the imports made for one process. The ``random`` module does so by itself."""
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    multiprocessing.current_process().authkey = os.urandom(32)
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()
    tempfile.tempdir = None
    for folder in folders:
        folder.__init__()  # in place, since other modules have imported the object
    importlib.invalidate_caches()
    ranks = sys.modules.get("lightning.fabric.utilities.rank_zero")
    if ranks:  # Lightning reads the rank's variables as it is imported
        ranks.rank_zero_only.rank = ranks._get_rank() or 0


def run(command):
    """Do what ``python`` does with a script, ``-m`` or ``-c``. Errors pass, for the interpreter to handle."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    main.__builtins__, sys.orig_argv = builtins, command
    first, *rest = without_flags(command)
    if first == "-m":
        sys.argv, sys.path[0] = ["-m", *rest[1:]], os.getcwd()
        runpy._run_module_as_main(rest[0])  # run_module() would put our own __main__ back before the exit
    elif first == "-c":
        sys.argv, sys.path[0] = ["-c", *rest[1:]], ""
        exec(rest[0], vars(main))
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.realpath(first))
        main.__file__, main.__loader__ = first, SourceFileLoader("__main__", first)
        exec(compile(Path(first).read_bytes(), first, "exec"), vars(main))


def main(descriptor, *libraries):
    before = dict(os.environ)
    for name in libraries:
        importlib.import_module(name)
    set_by_imports = dict(os.environ.items() - before.items())
    # wandb makes temporary folders as it is imported. If jobs shared them, the first to exit would remove them.
    folders = [one for one in gc.get_objects() if type(one) is tempfile.TemporaryDirectory]
    for folder in folders:
        folder.cleanup()
    # Freeing the libraries would take most of a job's exit, so hold them for ever. Its own objects end as usual.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(gc.get_objects()))
    gc.freeze()  # or a job's first collection would copy every page
    job = serve(Connection(int(descriptor)))
    move_in(job["cwd"], job["env"] | set_by_imports)
    take_terminal(job["log"])
    if sys.platform == "linux":
        job = keep_a_spare(job)
    renew(folders)
    run(job["command"])


if __name__ == "__main__":
    main(*sys.argv[1:])
