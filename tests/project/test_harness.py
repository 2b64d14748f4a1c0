"""A forked job must not differ from one in a new interpreter."""

import json
import os
import signal
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import ROOT, Job, until, xla

FACTS = """
    import atexit, json, multiprocessing, os, pickle, signal, sys, threading, time
    import __main__

    class Mine: ...

    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=Mine)
        child.start()
        child.join()
        print(child.exitcode, sys.argv, sys.orig_argv, sys.path[0], os.getcwd(), os.environ["JOB_WORD"])
        print(__file__, __spec__, __main__.Mine is Mine, pickle.dumps(Mine), multiprocessing.parent_process())
        print(os.getsid(0) == os.getpgrp() == os.getpid(), repr(sys.stdin.read()), signal.getsignal(signal.SIGINT))
        atexit.register(lambda: print("at exit:", repr(sys.last_value)))
        threading.Thread(target=lambda: (threading.main_thread().join(), print("the thread ends"))).start()
        sys.excepthook = lambda *error: print("uncaught", file=sys.stderr)
        raise ValueError("boom")
"""


def script(folder, text):
    (folder / "script.py").write_text(textwrap.dedent(text))
    return folder / "script.py"


def is_cold(job):
    return isinstance(job.process, subprocess.Popen)


def test_a_script_sees_the_same_start_and_exit(tmp_path):
    path, env = script(tmp_path, FACTS), {"JOB_WORD": "word"}
    forked, cold = (Job(tmp_path, path, "an argument", env=env, cold=cold).wait(1) for cold in (False, True))
    assert is_cold(cold) and not is_cold(forked)
    assert forked.output == cold.output and forked.output.endswith("the thread ends\nat exit: ValueError('boom')\n")


def test_jobs_share_no_random_state_or_temporary_folder(tmp_path):
    text = """
        import json, os, random, numpy, torch
        from wandb.sdk.data_types._private import MEDIA_TMP
        assert os.path.isdir(MEDIA_TMP.name)
        print(json.dumps([MEDIA_TMP.name, random.random(), numpy.random.rand(), torch.rand(4).tolist()]))
    """
    path = script(tmp_path, text)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: json.loads(Job(tmp_path, path).wait().output), range(2))
    assert all(one != other for one, other in zip(first, second, strict=True)) and not os.path.exists(first[0])


@pytest.mark.parametrize("layout", [None, xla("1x1")])
def test_what_is_imported_beforehand(tmp_path, layout):
    text = """
        from sys import modules
        assert "lightning" in modules and "lightning_wandb_xla.logger" not in modules
        assert "torch_xla" not in modules or not modules["torch_xla"]._XLAC._xla_runtime_is_initialized()
        print("lightning_wandb_xla" in modules, "torch_xla" in modules)
    """
    ours, torch_xla = Job(tmp_path, script(tmp_path, text), layout=layout).wait().output.split()
    assert ours == str(bool(layout)) and (torch_xla == "True" or not layout)  # Lightning 2.6.0 imports it by itself


def test_a_job_that_could_tell_is_not_forked(tmp_path):
    assert is_cold(Job(tmp_path, script(tmp_path, ""), env={"XLA_USE_BF16": "1"}).wait())
    assert is_cold(Job(tmp_path, script(tmp_path, "import sys; sys.modules")).wait())
    assert is_cold(Job(tmp_path, "pass", prefix=["-c"]).wait())


def test_a_forked_rank_is_its_launchers_child_and_has_its_own_rank(tmp_path):
    text = """
        import os, subprocess, sys, time
        from sys import modules
        was_imported = "lightning" in modules
        from lightning.fabric.utilities import rank_zero_only
        if sys.argv[1:]:
            print(was_imported, rank_zero_only.rank, os.getppid(), os.getpgrp(), "ours" in vars(os))
            time.sleep(100)
        os.ours = True
        env = os.environ | {"RANK": "2"}
        with subprocess.Popen([sys.executable, __file__, "rank"], env=env, stdout=subprocess.PIPE, text=True) as rank:
            seen = rank.stdout.readline()
            rank.terminate()
            print(rank_zero_only.rank, seen.strip(), repr(rank.stdout.read()), rank.wait())
    """
    job = Job(tmp_path, script(tmp_path, text), env={"RANK": "1"}).wait()
    pid, is_forked = job.process.pid, psutil.LINUX
    assert job.output == f"1 {is_forked} 2 {pid} {pid} False '' -15\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_and_orphans(tmp_path, number):
    text = """
        import os, subprocess, time
        subprocess.Popen(["sleep", "100"], start_new_session=True)
        if not os.fork():
            os.setsid()
            print("ready")
        time.sleep(100)
    """
    job = Job(tmp_path, script(tmp_path, text))
    until(lambda: "ready" in job.output)
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(0.1)
    os.killpg(job.process.pid, number)
    assert len(job.wait(-number).processes()) == 2
    job.kill()
    until(lambda: not job.processes(), 10)


def test_a_server_and_its_jobs_end_with_their_owner(tmp_path):
    sleeper = script(tmp_path, "import time; time.sleep(100)")
    text = f"""
        import os, sys, time, warm
        server, env = warm.Server(["torch"], os.environ), {{**os.environ, warm.ID: "1" * 32}}
        print(warm.Forked(server, [sys.executable, "{sleeper}"], "{tmp_path}", env, "{tmp_path}/log").pid)
        time.sleep(100)
    """
    owner = Job(tmp_path, textwrap.dedent(text), prefix=["-c"], env={"PYTHONPATH": str(ROOT / "tests/support")})
    job = psutil.Process(int(until(lambda: owner.output)))
    both = [job, job.parent()]
    owner.process.kill()
    until(lambda: all(map(has_ended, both)), 10)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
