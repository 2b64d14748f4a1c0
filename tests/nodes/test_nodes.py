"""The main run of a job on two nodes, which real torchrun starts."""

import os
import re
import signal

import common
import psutil
import pytest
from harness import Job, free_port, two_nodes, until
from reports import alerts, findings, line_of

slow = pytest.mark.slow
CAUSE = f"ValueError: the planted cause (at {line_of('on_two_nodes.py', 'raise')})"


def test_the_main_run_knows_the_other_nodes_slowness_stall_nan_and_error(tmp_path):
    first, second = two_nodes(tmp_path, "on_two_nodes.py", "function", "everything")
    second.await_note("paused")
    pattern = (
        r"Stalled: (core 1 is behind: it is at step 6, in common.py:\d+; core 0 waits in a collective.*)\. No step"
    )
    verdict = until(lambda: re.search(pattern, first.output), 60)[1]
    second.tell("go")
    main, other = first.wait(1).run(), second.wait(1).run()
    assert main.summary["failure"] == f"core 1: {CAUSE}" and main.exit_code == 1
    assert "\x1b" not in (text := (main.path / "files/failure.txt").read_text()) and "core 0: RuntimeError" in text
    assert {rank for _, rank in main.series("health/slowest_core")[1:]} == {1}
    (finding,) = findings(main)
    assert "was nan at step 7, and rank 1 had it first. " in finding
    assert {verdict, finding} <= set(alerts(main)) and alerts(other) == []


@slow
@pytest.mark.parametrize(("way", "ranks"), [("trainer", 2), ("finally", 1), ("plain", 1)])
def test_the_first_real_error_needs_no_option(tmp_path, way, ranks):
    first, second = (job.wait(1) for job in two_nodes(tmp_path, "on_two_nodes.py", way, "raise", ranks=ranks))
    run = first.run()
    assert (run.summary["failure"], run.preempted) == (f"core {2 * ranks - 1}: {CAUSE}", False)
    assert run.series("tag") == common.tags(8) and second.runs == []


@slow
def test_a_node_that_could_say_nothing_is_pointed_to(tmp_path):
    first, _ = (job.wait(1) for job in two_nodes(tmp_path, "on_two_nodes.py", "function", "kill"))
    assert re.match(
        r"(?s)core 0: RuntimeError.*may only echo a failure on another host", first.run().summary["failure"]
    )


@slow
@pytest.mark.parametrize("way", ["trainer", "finally"])
def test_a_healthy_job_gets_no_word(tmp_path, way):
    cold = way == "trainer"  # once with a new interpreter for each agent and rank
    jobs = [job.wait() for job in two_nodes(tmp_path, "on_two_nodes.py", way, "none", cold=cold)]
    assert [(job.warnings, job.run().tags, job.run().exit_code) for job in jobs] == [([], [], 0)] * 2
    for job in jobs:  # torchrun itself may find the store gone, if the first node is quick to exit
        assert job.output.count("[c10d] recv") <= job.output.count("Error waiting on exit barrier")


@slow
@pytest.mark.parametrize(
    ("way", "nodes"), [("function", "01"), ("function", "1"), ("function", "0"), ("trainer", "01")]
)
def test_sigterm_to_any_node_is_preemption_on_every_hosts_run(tmp_path, way, nodes):
    jobs = two_nodes(tmp_path, "on_two_nodes.py", way, "pause")
    pids = [job.await_note("paused")[0]["pid"] for job in jobs]
    for node in map(int, nodes):
        os.kill(pids[node], signal.SIGTERM)
    for node in map(int, nodes):
        until(lambda node=node: "Received SIGTERM" in jobs[0].output or pids[node] not in ids(jobs[node]))
    for job in jobs:
        job.tell("go")
    for run in (job.wait(None).run() for job in jobs):
        assert (run.preempted, run.tags, run.summary.get("failure")) == (True, [], None)
        assert run.exit_code == 143


def ids(job):
    return [process.pid for process in job.processes()]


@slow
def test_sigterm_to_a_process_that_the_script_has_forked_is_no_preemption(tmp_path):
    job = Job(tmp_path, "stops_a_child.py", env={"SLURM_JOB_ID": "7"}).wait()
    assert job.note("child")["has_heard"] and job.note("parent")["causes"] == []
    assert (job.run().exit_code, job.run().preempted, job.run().series("tag")) == (0, False, common.tags(4))


@slow
def test_a_restart_that_dies_in_its_set_up_is_a_failure(tmp_path, server):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 1, "--master-port", free_port()]
    Job(tmp_path, "restarted.py", prefix=torchrun, env=server.env).wait(1)
    (run,) = server.runs
    assert (run.tags, run.exit_code, run.preempted) == (["failed"], 143, False)
    assert "SIGTERM before all ranks had connected" in run.summary["failure"]


def test_a_rank_that_waits_for_the_others_in_native_code_hears_sigterm(tmp_path):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": (port := free_port()), "NODE_RANK": "0"}
    job = Job(tmp_path, "fit.py", "--setup", "ddp", "--trainer", '{"devices": 1, "num_nodes": 2}', env=env)
    until(lambda: any(one.laddr.port == int(port) for one in psutil.Process(job.process.pid).net_connections()))
    job.process.terminate()
    run = job.wait(-signal.SIGTERM, seconds=30).run()
    assert (run.tags, run.exit_code, run.preempted) == (["failed"], 143, False)


@pytest.mark.parametrize(("setup", "eager"), [("cpu", "true"), ("ddp_fork", "false")], ids=["main process", "worker"])
def test_whichever_process_resumes_a_run_clears_its_failure(tmp_path, server, setup, eager):
    def start(*arguments, code):
        logger = f'{{"id": "job", "eager": {eager}}}'
        arguments = ["--setup", setup, "--logger", logger, "--no-early-row", *arguments]
        Job(tmp_path, "fit.py", *arguments, env=server.env).wait(code)
        return server.runs[0].tags, "failure" in server.runs[0].summary, server.runs[0].exit_code

    assert start("--fault", "raise", code=1) == (["failed"], True, 1)
    assert start(code=0) == (["recovered"], False, 0)
    assert server.runs[0].summary["trainer/global_step"] > 1  # a process that attaches must not send the old summary


def test_a_slurm_requeue_is_preemption(tmp_path, server):
    (scontrol := tmp_path / "scontrol").write_text("#!/bin/sh\ntouch requeued")
    scontrol.chmod(0o700)
    slurm = {"NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_NAME": "job", "JOB_ID": "7"}
    env = {f"SLURM_{name}": value for name, value in slurm.items()} | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = Job(tmp_path, "fit.py", "--fault", "pause", env=server.env | env)
    job.await_note("paused")
    job.process.send_signal(signal.SIGUSR1)
    until(lambda: (tmp_path / "requeued").exists() and server.runs[0].preempted)
    job.process.terminate()
    until(lambda: "Bypassing SIGTERM" in job.output)
    job.tell("go")
    job.wait()
    assert [(run.tags, run.exit_code, run.summary.get("failure")) for run in server.runs] == [([], 143, None)]


@slow
@pytest.mark.xla
def test_on_a_pod_the_main_run_says_no_more_than_it_knows(tmp_path):
    arguments = ["--setup", "tpu", "--fault", "raise", "--core", 2, "--logger", '{"health": true}']
    job = Job(tmp_path, "fit.py", *arguments, layout="1x2", hosts=2).wait(1)
    main, other = job.run("host0"), job.run("host1")
    assert "may only echo a failure on another host" in main.summary["failure"]
    assert re.fullmatch(r"core 2: ValueError: boom \(at fit.py:\d+\)", other.summary["failure"])
    assert "health/slowest_core" not in main.summary and main.summary["health/slowest_core_on_host"] in (0, 1)


@slow
@pytest.mark.xla
def test_sigterm_to_a_whole_pod_is_preemption_on_every_hosts_run(tmp_path, server):
    arguments = ["--setup", "tpu", "--fault", "pause", "--logger", '{"per_core": true}']
    job = Job(tmp_path, "fit.py", *arguments, layout="2x1", hosts=2, env=server.env)
    job.await_note("paused", 4)
    os.killpg(job.process.pid, signal.SIGTERM)
    until(lambda: [run.exit_code for run in server.runs] == [143, 143], 60)
    assert [(run.preempted, run.tags, run.summary.get("failure")) for run in server.runs] == [(True, [], None)] * 2
