"""What a large model brings: graphs that do not fit, steps of seconds, and many values in a step."""

import pytest
from harness import Job

pytestmark = pytest.mark.xla
#: The Trainer comes last. Its teardown fails too, so its signal handler keeps the tensors that have no value.
SCENARIOS = "failed_compile only_watch_fails many_calls idle_with_a_pending_value long_step failed_compile_in_a_trainer"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    env = {"XLA_ENABLE_PARAM_ALIASING": "0"}
    return Job(tmp_path_factory.mktemp("job"), "large_models.py", *SCENARIOS.split(), layout="1x1", env=env).wait()


def steps(run, key):
    return [step for step, _ in run.series(key)]


def test_the_compilers_error_reaches_the_script_and_the_next_model_trains(job):
    assert "out_of_hbm" in job.note("failed compile")["error"]
    assert steps(job.run("failed_compile"), "loss0") == [0, 1, 3, 4, 5]


def test_under_a_trainer_it_is_the_runs_failure(job):
    run = job.run("failed_compile_in_a_trainer")
    assert "out_of_hbm" in run.summary["failure"] and "out_of_hbm" in job.note("in a trainer")["error"]
    assert steps(run, "loss") == [0, 1]


def test_training_goes_on_if_only_the_graph_of_watch_does_not_compile(job):
    assert steps(job.run("only_watch_fails"), "loss0") == [0, 1, 2]
    assert sum("watch() cannot see" in text and "out_of_hbm" in text for text in job.warnings) == 1


def test_a_hundred_calls_in_a_step_add_one_graph_and_one_transfer(job):
    note, run = job.note("many calls"), job.run("many_calls")
    assert (note["executions"], note["transfers"], note["compiles"]) == (2, 1, 0) and len(run.history) == 8 * 99
    assert run.series("after48") == run.series("loss0")
    assert [value for _, value in run.series("loss49")] == pytest.approx([v + 49 for _, v in run.series("loss0")])


def test_the_background_reads_a_computed_value_and_runs_no_graph(job):
    assert (job.note("idle")["sent"], job.note("idle")["executions"]) == ([6], 0)
    assert job.run("idle_with_a_pending_value").series("value") == [(0, 6), (1, 8)]


def test_the_script_logs_and_syncs_while_the_background_waits_for_the_device(job):
    assert job.note("the device")["was_let_go"] and job.run("long_step").series("value") == [(0, 2), (1, 4)]
