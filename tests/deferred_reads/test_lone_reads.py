"""No logging call makes the writer run a graph that the other cores do not. On a TPU that would hang."""

import pytest
from harness import Job

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "lone_reads.py", "anything", "behind_a_rank_check", layout="2x1").wait()


def test_random_nested_values_in_every_logging_call_run_the_same_graphs(job):
    writer, other = ([note["graphs"] for note in job.notes("call") if note["ordinal"] == core] for core in (0, 1))
    assert writer == other and len({note["call"] for note in job.notes("call")}) == 8
    writer, other = job.notes("anything")
    assert writer["graphs"] == other["graphs"] != []


def test_each_of_them_arrives_with_its_value_at_logging_time(job):
    history, expected = job.run("anything").history, job.notes("anything")[0]["expected"]
    assert {str(row["case"]): row[f"key{row['case'] % 9}"] for row in history if "case" in row} == expected
    assert len(history) == len(job.notes("call")) / 2


def test_a_rank_check_around_a_pending_tensor_gets_a_warning_and_a_meta_tensor_costs_only_its_key(job):
    meta, alone = job.warnings
    assert "'meta'" in meta and "on the meta device" in meta
    assert alone.startswith("Only core 0 logged 'alone'") and "no rank check" in alone
    row = job.run("behind_a_rank_check").history[1]
    assert (row["computed"], row["alone"], "meta" in row) == ([1, 1], 1, False)


def test_that_warning_does_not_wait_for_the_jobs_end(tmp_path):
    (warning,) = Job(tmp_path, "lone_reads.py", "while_the_job_runs", layout="1x2").wait().warnings
    assert warning.startswith("Only core 0 logged 'alone'")
