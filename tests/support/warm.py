"""Imports take most of a job's time, so a server makes them once and forks each job.

The server imports nothing of ours, and never starts the XLA runtime. It ends, with its jobs, when its owner does.
"""

import builtins
import contextlib
import ctypes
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

LIBRARIES = ["torch", "torch._dynamo", "lightning", "wandb"]  # the first optimizer would import torch._dynamo
XLA_LIBRARIES = ["torch_xla", "torch_xla.distributed.parallel_loader", "torch_xla.distributed.xla_multiprocessing"]
ID = "JOB_ID"  # 32 characters in the environment, which mark a job and all its descendants


class Server:
    """The owner's end. The process starts with the first job. Threads may share it."""

    def __init__(self, libraries, env):
        self._libraries, self._env = libraries, {**env, ID: "0" * 32}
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


def show_id(value):
    """Other processes see the environment that this one started with, so overwrite the server's id in place."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(ID.encode()), value.encode(), 32)


def move_in(cwd, env, log):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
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


def run(command):
    """Do what ``python script.py`` or ``python -m module`` does. Errors pass, for the interpreter to handle."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    main.__builtins__, sys.orig_argv = builtins, command
    if command[1] == "-m":
        sys.argv, sys.path[0] = ["-m", *command[3:]], os.getcwd()
        runpy._run_module_as_main(command[2])  # run_module() would put our own __main__ back before the exit
    else:
        sys.argv, sys.path[0] = command[1:], os.path.dirname(os.path.realpath(command[1]))
        main.__file__, main.__loader__ = command[1], SourceFileLoader("__main__", command[1])
        exec(compile(main.__loader__.get_data(command[1]), command[1], "exec"), vars(main))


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
    move_in(job["cwd"], job["env"] | set_by_imports, job["log"])
    renew(folders)
    run(job["command"])


if __name__ == "__main__":
    main(*sys.argv[1:])
