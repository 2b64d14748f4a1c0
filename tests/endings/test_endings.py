"""Exceptions, kills and signals."""

import json
import os
import signal
import time

import common
import psutil
import pytest
from harness import Job, until, xla

TPU = xla("tpu", "2x2", id="2x2")


def fit(folder, setup, layout, *args, **kwargs):
    return Job(folder, "fit.py", "--setup", setup, *args, layout=layout, **kwargs)


@pytest.mark.parametrize(("setup", "layout"), [TPU, ("ddp_fork", None), ("cpu", None)])
def test_a_caught_exception_fails_the_run_and_keeps_its_rows_and_checkpoint(tmp_path, setup, layout):
    core = int(setup != "cpu")
    arguments = [
        "--fault",
        "raise",
        "--core",
        core,
        "--catch",
        "--checkpoint-every",
        1,
        "--logger",
        '{"log_model": true}',
    ]
    run = fit(tmp_path, setup, layout, *arguments).wait().run()
    assert (
        run.exit_code == 1
        and "failed" in run.tags
        and "ValueError: boom" in (run.path / "files/failure.txt").read_text()
    )
    assert run.series("tag") == common.tags(2)
    assert [one["metadata"]["original_filename"] for one in run.artifacts] == ["epoch=0-step=2.ckpt"]


@pytest.mark.slow
def test_an_exception_on_another_ddp_rank_fails_the_run(tmp_path):
    run = fit(tmp_path, "ddp", None, "--fault", "raise", "--core", 1, "--catch").wait().run()
    assert run.exit_code == 1 and run.series("tag") == common.tags(2)


@pytest.mark.parametrize(("setup", "layout"), [TPU, ("cpu", None)])
def test_a_later_stage_that_succeeds_clears_the_failure(tmp_path, server, setup, layout):
    fit(tmp_path, setup, layout, "--fault", "raise", "--catch", "--then", "refit", env=server.env).wait()
    (run,) = server.runs
    assert (run.exit_code, run.tags, run.summary.get("failure")) == (0, ["recovered"], None)
    assert run.series("tag") == common.tags(2) + common.tags(4)


def test_the_scripts_own_exit_code_is_the_runs(tmp_path):
    assert fit(tmp_path, "cpu", None, "--fault", "exit").wait(3).run().exit_code == 3


@pytest.mark.parametrize(("setup", "layout"), [TPU, ("ddp_fork", None)])
def test_a_killed_writer_fails_the_run_and_loses_two_steps_at_most_and_on_xla_six(tmp_path, setup, layout):
    arguments = [
        "--fault",
        "kill",
        "--at",
        10,
        "--epochs",
        3,
        "--checkpoint-every",
        3,
        "--logger",
        '{"log_model": true}',
    ]
    run = fit(tmp_path, setup, layout, *arguments, "--catch").wait().run()
    assert run.exit_code == 1 and not run.preempted
    assert run.series("tag") in [common.tags(steps) for steps in range(4 if layout else 8, 11)]
    assert [one["metadata"]["original_filename"] for one in run.artifacts] == ["epoch=2-step=9.ckpt"]


def test_an_error_of_lightnings_sigterm_handler_is_not_called_ours(tmp_path):
    job = fit(tmp_path, "ddp_fork", None, "--fault", "raise", "--core", 1, "--catch", "--sigterm-in-report").wait()
    assert job.notes("handler raised") and job.warnings == []
    assert job.run().summary["failure"].startswith("core 1: ValueError: boom")
    assert job.run().series("tag") == common.tags(2)


@pytest.mark.xla
def test_a_failure_shows_while_the_other_cores_block(tmp_path, server):
    job = fit(tmp_path, "tpu", "2x2", "--fault", "raise-alone", "--core", 3, env=server.env)
    job.await_note("paused", 3)
    (raising,) = job.await_note("raising")
    until(
        lambda: "failed" in server.runs[0].tags and "failure.txt" in server.runs[0].files,
        raising["time"] + 10 - time.time(),
    )
    assert "Core 3 failed:\nTraceback" in job.output and "ValueError: boom" in job.output
    assert job.process.poll() is None and server.runs[0].exit_code is None
    job.tell("go")
    job.wait(1)
    assert server.runs[0].exit_code == 1


@pytest.mark.parametrize(("setup", "layout", "cores"), [xla("tpu", "2x2", 4), ("cpu", None, 1)])
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["launcher", "group"])
def test_ctrl_c_fails_the_run_even_if_it_is_caught(tmp_path, setup, layout, cores, send):
    job = fit(tmp_path, setup, layout, "--fault", "pause", "--catch")
    job.await_note("paused", cores)
    send(job.process.pid, signal.SIGINT)
    run = job.wait(seconds=30).run()
    assert run.exit_code == 1 and run.series("tag") == common.tags(2) and not run.preempted


@pytest.mark.parametrize(
    ("setup", "layout", "cores", "send", "eager"),
    [
        xla("tpu", "2x2", 4, os.kill, True, id="2x2-launcher"),
        xla("tpu", "2x2", 4, os.killpg, False, id="2x2-group-lazy"),
        pytest.param("ddp_fork", None, 2, os.kill, True, id="ddp_fork-launcher"),
    ],
)
def test_sigterm_with_the_default_action(tmp_path, server, setup, layout, cores, send, eager):
    arguments = [
        "--fault",
        "pause",
        "--checkpoint-every",
        1,
        "--logger",
        json.dumps({"log_model": True, "eager": eager}),
    ]
    job = fit(tmp_path, setup, layout, *arguments, *([] if eager else ["--no-early-row"]), env=server.env)
    job.await_note("paused", cores)
    sent = time.monotonic()
    send(job.process.pid, signal.SIGTERM)
    job.wait(-signal.SIGTERM, seconds=30)
    until(lambda: not job.processes(), sent + 30 - time.monotonic())
    (run,) = server.runs
    assert run.preempted and run.exit_code == 143 and run.series("tag") == common.tags(2) and len(run.artifacts) == 1
    assert (run.tags, run.summary.get("failure")) == ([], None)


def test_a_trial_that_its_agent_stops_is_not_marked_for_another_try(tmp_path, server):
    env = {**server.env, "WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial"}
    script = (
        "import os, time, lightning_wandb_xla as x; x.XlaSafeWandbLogger(); os.kill(os.getpid(), 15); time.sleep(99)"
    )
    Job(tmp_path, script, prefix=["-c"], env=env).wait(-signal.SIGTERM)
    assert [(run.sweep, run.exit_code, run.preempted) for run in server.runs] == [("sweep", 143, False)]


def test_sigterm_leaves_lightnings_graceful_stop_alone(tmp_path):
    job = fit(tmp_path, "cpu", None, "--fault", "pause")
    job.await_note("paused")
    job.process.terminate()
    until(lambda: "Received SIGTERM" in job.output)
    job.tell("go")
    run = job.wait().run()
    assert (tmp_path / "rescue/on_exception.ckpt").is_file()
    assert (run.preempted, run.exit_code, run.tags) == (True, 143, []) and run.series("tag") == common.tags(3)


@pytest.mark.xla
def test_sigterm_calls_the_earlier_handler_and_kills_nothing(tmp_path):
    job = fit(tmp_path, "tpu", "2x2", "--fault", "pause", "--handler")
    workers = {note["pid"] for note in job.await_note("paused", 4)}
    for pid in (job.process.pid, *workers):
        os.kill(pid, signal.SIGTERM)
    assert {note["pid"] for note in job.await_note("handler", 3)} == {job.process.pid, *workers}
    job.tell("go")
    run = job.wait().run()
    assert run.preempted and run.exit_code == 0 and run.series("tag") == common.tags(4)


@pytest.mark.xla
def test_dataloader_workers_keep_the_earlier_handler(tmp_path):
    job = fit(tmp_path, "tpu", "2x1", "--fault", "loader", "--handler").wait()
    assert [note["handler"].split(" at ")[0] for note in job.notes("loader")] == ["<function handler"] * 2


@pytest.mark.parametrize(("how", "state"), [("wait", (143, True)), ("exit", (0, False))])
def test_a_sigterm_does_not_cut_a_shutdown_short(tmp_path, server, how, state):
    job = Job(tmp_path, "slow_shutdown.py", how, env=server.env)
    job.await_note("logged")
    if how == "wait":
        job.process.terminate()
    job.await_note("finishing")
    job.process.terminate()
    job.await_note("signal", 1 + (how == "wait"))
    job.tell("go")
    job.wait(-signal.SIGTERM)
    (run,) = server.runs
    assert (run.exit_code, run.preempted) == state and run.series("tag") == common.tags(20)


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "pools.py").wait()


def test_a_pools_trials_end_as_finished_unless_they_are_cut_off(pools):
    found = [(run.exit_code, run.preempted, len(run.series("tag"))) for run in map(pools.run, ["a", "b", "c", "stuck"])]
    assert found == [(0, False, 4)] * 3 + [(143, True, 1)]


def test_a_pools_worker_attaches_only_to_write(pools):
    run = pools.run("parent")
    assert pools.note("read")["found"] == [[run.id, run.id, 7, 7, None]] * 2 and len(pools.notes("_attach")) == 1
    assert (run.config["from_pool"], run.series("tag"), run.exit_code, run.preempted) == (1, common.tags(1), 0, False)


def test_a_pools_idle_worker_ends_though_sigterm_does_not_interrupt_its_wait(tmp_path):
    job = Job(tmp_path, "missed_sigterm.py", "in_a_pools_lock").wait()
    assert job.notes("signalled")
    assert job.note("child")["code"] == -signal.SIGTERM
    assert (job.run().exit_code, job.run().preempted, job.run().series("tag")) == (0, False, common.tags(1))


@pytest.mark.parametrize("moment", ["in_a_fork", "in_an_interrupted_fork"])
def test_a_child_that_gets_sigterm_as_it_is_forked_dies_of_it(tmp_path, moment):
    job = Job(tmp_path, "missed_sigterm.py", moment).wait()
    assert bool(job.notes("interrupted")) == (moment == "in_an_interrupted_fork")
    assert job.note("child")["code"] == -signal.SIGTERM and job.note("parent")["blocked"] == []
    assert (job.run().exit_code, job.run().preempted, job.run().series("tag")) == (0, False, common.tags(1))


def test_the_users_handler_does_not_run_in_a_child_that_is_half_set_up(tmp_path):
    assert Job(tmp_path, "missed_sigterm.py", "in_a_fork_with_a_handler").wait().note("child")["code"] == 0


def test_the_scripts_exit_handlers_can_log_whenever_they_were_registered(tmp_path):
    run = Job(tmp_path, "exit_handlers.py").wait().run()
    assert ([value for _, value in run.series("final")], run.exit_code) == (["last", "middle", "first"], 0)


def waiting(folder, way, **kwargs):
    job = Job(folder, "in_native_code.py", way, **kwargs)
    (note,) = job.await_note("waiting")
    until(lambda: psutil.Process(note["pid"]).status() == psutil.STATUS_SLEEPING)
    return job


@pytest.mark.parametrize(
    ("way", "state"),
    [
        ("plain", (143, True, [])),
        ("after_a_failure", (1, False, ["failed"])),
        *((way, (143, True, [])) for way in ("beside_an_event_loop", "after_an_event_loop", "with_a_default_timeout")),
    ],
)
def test_sigterm_ends_a_process_that_waits_in_native_code(tmp_path, way, state):
    job = waiting(tmp_path, way)
    job.process.terminate()
    run = job.wait(-signal.SIGTERM, seconds=30).run()
    assert (run.exit_code, run.preempted, run.tags) == state
    assert way == "after_a_failure" or run.series("tag") == common.tags(1)


def test_a_pool_can_end_a_trial_that_waits_in_native_code(tmp_path):
    job = waiting(tmp_path, "in_a_pool")
    job.tell("go")
    run = job.wait(seconds=30).run()
    assert (run.exit_code, run.series("tag")) == (143, common.tags(1))


def test_under_the_scripts_handler_sigterm_in_native_code_marks_the_run_and_kills_nothing(tmp_path, server):
    job = waiting(tmp_path, "with_a_handler", env=server.env)
    job.process.terminate()
    until(lambda: server.runs[0].preempted)
    assert job.process.poll() is None and server.runs[0].exit_code is None and job.notes("handler") == []


def test_a_childs_sigterm_is_not_its_parents(tmp_path):
    job = Job(tmp_path, "in_native_code.py", "after_a_childs_sigterm").wait()
    assert job.note("handler")["pid"] != job.process.pid and (job.run().exit_code, job.run().preempted) == (0, False)


def test_a_handler_that_puts_ours_back_is_still_a_graceful_stop(tmp_path):
    run = Job(tmp_path, "in_native_code.py", "with_a_handler_that_puts_ours_back").wait().run()
    assert (run.exit_code, run.preempted, run.series("tag")) == (0, True, common.tags(1))
