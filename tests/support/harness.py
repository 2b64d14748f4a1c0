"""Starts the tests' job scripts as real processes, and collects what they leave behind."""

import atexit
import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest
import warm

from lightning_wandb_xla.testing import read_run, read_runs

ROOT = Path(__file__).parents[2]
#: Each has a feature's tests with their job scripts, or what they all share.
FOLDERS = sorted({file.parent for file in ROOT.glob("tests/*/*.py")})
STEP = "trainer/global_step"

_PYTHON = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": os.pathsep.join(map(str, FOLDERS)),
    "PYTHONDONTWRITEBYTECODE": "",  # or each process of each job would compile our package again
}
#: Compiling takes half of an emulated job's time, and its graphs are tiny. A cold job has the compiler's defaults.
QUICK_COMPILER = {
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
}
#: The starts of the variables that no library reads as it is imported, or that ``warm.renew`` applies again.
_READ_LATER = ("WANDB_", "JOB_", "PATH", "TMPDIR", "MASTER_", "SLURM_", "OMPI_", "JSM_", "LSB_", "TORCHELASTIC_")
_READ_LATER += ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "USE_TORCH_XLA")
_TORCHRUN = ["-m", "torch.distributed.run"]
# The environment is copied now, before any test has changed it.
_PLAIN_SERVER = warm.Server(warm.LIBRARIES, os.environ | _PYTHON | QUICK_COMPILER)
_XLA_SERVER = warm.Server(warm.LIBRARIES + warm.XLA_LIBRARIES, os.environ | _PYTHON | QUICK_COMPILER)


def xla(*values, id=None, slow=False):
    return pytest.param(*values, marks=[pytest.mark.xla, *[pytest.mark.slow] * slow], id=id)


def script_named(name):
    (found,) = ROOT.glob(f"tests/*/{name}")
    return found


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


def _needs_own_imports(prefix, script, env):
    """Whether the job could tell that its libraries were imported before it began."""
    if prefix and list(prefix[:2]) != _TORCHRUN:
        return True
    if any(not name.startswith(_READ_LATER) for name in env):  # such as XLA's switches
        return True
    return os.path.isfile(script) and bool(re.search(r"sys\.modules(?!\[)", Path(script).read_text()))


class Job:
    """A running script. Its output goes to a file, since an orphaned wandb service would hold a pipe open.

    It is forked from a process that has imported torch, Lightning and wandb, and torch-xla if there is a ``layout``.
    So are the ranks and workers that it starts. They all get new interpreters if it has ``cold=True``, a ``prefix``
    other than torchrun, a name in ``env`` that is not in ``_READ_LATER``, or a script that searches ``sys.modules``.
    ``COLD_JOBS=1`` in pytest's environment does that for every job, to tell a fault of the forking from a real one.
    """

    started = []

    def __init__(self, folder, script, *args, layout=None, hosts=1, first_core=0, env=None, prefix=(), cold=False):
        self.folder, self._token = Path(folder), uuid.uuid4().hex
        self.folder.mkdir(exist_ok=True)
        self._log, self._notes = (self.folder.absolute() / f"{self._token}.{kind}" for kind in ("log", "notes"))
        self._notes.touch()
        self._log.touch()
        if str(script).endswith(".py"):
            script = script if os.path.isabs(script) else script_named(script)
        elif not layout and not prefix:  # an option of the interpreter's, such as -c
            cold = True
        cold = cold or os.environ.get("COLD_JOBS") or _needs_own_imports(prefix, script, env or {})
        if layout:
            where = ["--layout", layout, "--hosts", hosts, "--first-core", first_core]
            prefix = ["-m", "lightning_wandb_xla", "emulate", *where]
        command = list(map(str, [sys.executable, *prefix, script, *args]))
        env = {**os.environ, **_PYTHON, "JOB_NOTES": str(self._notes), warm.ID: self._token, **(env or {})}
        if cold:
            with self._log.open("w") as log:
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
                self.process = subprocess.Popen(command, cwd=self.folder, env=env, start_new_session=True, **streams)
        else:
            server = _XLA_SERVER if layout else _PLAIN_SERVER
            self.process = warm.Forked(server, command, self.folder.absolute(), env | QUICK_COMPILER, self._log)
        Job.started.append(self)

    def wait(self, code=0, seconds=240):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        found = self.process.returncode
        if found is None:
            self.kill()
        assert found is not None and code in (found, None), f"exit code {found}:\n{self.output[-6000:]}"
        swallowed = [text for text in self.warnings if text.startswith("Could not ")]
        assert not swallowed, swallowed
        return self

    def processes(self):
        """Everything that the job started and that is still alive, wandb's service included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(warm.ID) == self._token:
                    found.append(process)
        return found

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        # A forked job never frees the libraries, and triton reports that as a leak.
        return re.sub(r"(?s)nanobind: leaked.*?refleaks\.html\n?", "", self._log.read_text(errors="replace"))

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


def two_nodes(folder, script, *args, ranks=1, env=None, cold=False):
    """Start the script under real torchrun on two nodes, with so many ``ranks`` each. They share no folder."""
    port, jobs = free_port(), []
    for node in range(2):
        torchrun = [*_TORCHRUN, "--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={ranks}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        own = tempfile.mkdtemp(prefix="node")  # a socket's path has to be short
        atexit.register(shutil.rmtree, own, ignore_errors=True)
        variables = {**(env or {}), "TMPDIR": own}
        jobs.append(Job(Path(folder, str(node)), script, *args, prefix=torchrun, env=variables, cold=cold))
    return jobs
