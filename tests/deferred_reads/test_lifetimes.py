"""Deferred reads leave no patch behind, and keep none of the script's tensors alive on the writer alone."""

import pytest
from harness import Job

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "lifetimes.py", layout="1x1").wait()


def test_the_patches_on_syncs_go_with_the_run_and_lightnings_with_the_logger(job):
    patched = [job.note(when)["patched"] for when in ("training", "finished", "gone")]
    assert patched == [["syncs", "other logger", "lightning"], ["lightning"], []]
    assert job.run("patches").summary["late"] == 2


def test_a_queued_row_does_not_hold_the_ranks_own_values(job):
    """Only the writer queues it, so the tensors would be outputs of the writer's next graph alone."""
    assert not job.note("own values")["is_alive"] and job.run("own").summary["value"] == 3
