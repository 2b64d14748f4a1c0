"""When a row with XLA tensors arrives, and what becomes of the device's errors meanwhile."""

import pytest
from harness import Job

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    env = {"XLA_ENABLE_PARAM_ALIASING": "0"}
    return Job(tmp_path_factory.mktemp("job"), "late_rows.py", layout="1x1", env=env).wait()


def test_a_row_is_read_three_syncs_later_and_the_host_does_not_wait_before(job):
    assert [note["was_let_go"] for note in job.notes("the device")] == [True] * 4 and job.note("due")["sent"] == [2]
    assert job.run("never_waits_for_the_last_steps").series("value") == [(0, 2), (1, 3), (2, 4), (3, 5)]


def test_rows_arrive_at_once_in_eager_mode(job):
    assert job.note("eager")["sent"] == [2, 4, 6] and job.warnings == []


def test_a_pending_value_that_the_script_holds_does_not_change_the_training_graph(job):
    assert job.note("now and then")["compiles"][2:] == [0] * 4  # the graph that copies it is known by now
    assert [step for step, _ in job.run("now_and_then").series("value")] == [3, 5]


def test_each_key_has_its_own_value_whichever_tensor_is_logged_twice(job):
    rows = [[row[key] for key in ("a", "either", "b")] for row in job.run("one_tensor_under_two_keys").history]
    assert rows == [[2 * sign, either * sign, 3 * sign] for sign in (1, -1) for either in (2, 3, 2)]
    # Once this fails, torch-xla tells the two graphs apart, and `mark_repeats` can go.
    assert job.note("upstream")["stacks"] == [[-2, -2, -3]] * 2


def test_a_signal_handler_may_sync_or_finish_in_the_middle_of_a_sync(job):
    assert job.run("handler_in_a_sync").series("value") == [(0, 4), (1, 6)]


def test_a_compiled_step_may_log(job):
    run = job.run("compiled")
    assert (run.series("value"), run.series("direct")) == ([(0, 2), (1, 6), (2, 10)], [(0, 1), (1, 3), (2, 5)])


def test_rows_without_a_sync_do_not_pile_up(job):
    (first, before), (second, after) = job.note("thousands")["held"]
    assert first == second == 1000 and after - before < 1000 * 50  # a row that was kept would be ten times that


def test_without_a_private_name_of_torch_xla_each_metric_is_read_at_once(tmp_path):
    job = Job(tmp_path, "without_a_private_name.py", layout="1x1").wait()
    run = job.run("run")
    assert run.series("direct") == run.series("through Fabric") == [(0, 2), (1, 4)]
    assert len(job.warnings) == 1 and "lacks what defer_metrics needs" in str(job.warnings[0])


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "device_errors.py", layout="1x1").wait()


@pytest.mark.parametrize(
    "name", ["then read", "then read for inference", "then synced", "then finished", "then saved", "then watched"]
)
def test_an_error_that_the_background_thread_took_reaches_the_training_thread(failed, name):
    assert "Out of memory" in failed.note(name)["error"] and failed.run(name).series("a") == [(0, 2)]


@pytest.mark.parametrize("name", ["just logged", "caught and retried", "watched", "last graph", "then trained on"])
def test_an_error_on_the_device_reaches_the_training_thread(failed, name):
    assert "Out of memory" in failed.note(name)["error"] and failed.note("afterwards")["value"] == 6


def test_only_the_rows_of_the_failed_graph_are_lost(failed):
    assert [failed.run(name).summary["lost_rows"] for name in ("just logged", "caught and retried")] == [1, 1]
    assert failed.run("caught and retried").series("a") == [(1, 5)] and failed.notes("went on") == []
