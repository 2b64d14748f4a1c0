"""Two emulated hosts."""

import json
import threading
from unittest import mock

import common
import pytest
from harness import Job

from lightning_wandb_xla.rank import may_be_pod
from lightning_wandb_xla.util.timeouts import timeouts

pytestmark = pytest.mark.xla
LARGE = {f"key{i}": "x" * 100 for i in range(300)}


@pytest.fixture(
    scope="module",
    params=[pytest.param(0, marks=pytest.mark.slow), 7],
    ids=["writer-on-host-0", "writer-last-on-host-1"],
)
def job(request, tmp_path_factory):
    arguments = ["--setup", "tpu", "--then", "test", "--checkpoint-every", 2]
    logger = json.dumps({"config": LARGE, "per_core": bool(request.param), "log_model": True})
    pod = {"layout": "2x2", "hosts": 2, "first_core": request.param}
    job = Job(tmp_path_factory.mktemp("job"), "fit.py", *arguments, "--logger", logger, **pod).wait()
    job.host, job.per_core = request.param // 4, bool(request.param)
    return job


@pytest.fixture(scope="module")
def run(job):
    return job.run(f"host{job.host}")


def test_one_run_holds_fit_and_test(job, run):
    assert len(job.runs) == 1 + job.per_core and job.warnings == []
    assert run.series("tag") == common.tags(4) and run.exit_code == 0
    assert run.series("test")[0][1] == pytest.approx(common.sgd_by_hand(1)[1], abs=1e-5)
    assert len(run.artifacts) == 1


def test_every_core_and_launcher_has_the_version_and_the_config(job, run):
    assert [note["version"] for note in job.notes("core") + job.notes("launcher")] == [run.id] * 10
    assert all(note["config"].items() >= LARGE.items() for note in job.notes("core"))
    assert list(job.folder.glob(f"host{job.host}/lightning_logs/{run.id}/checkpoints/*.ckpt"))


def test_the_launchers_writes_arrive_once(job, run):
    assert run.config == {**LARGE, "lr": 0.1, "before": 1, "also_before": 2, "after": str(job.host)}
    assert [value for _, value in run.series("row_before")] == [3]


def test_the_other_host_writes_a_companion_run_under_per_core(job, run):
    others = [other for other in job.runs if other.id != run.id]
    assert [(other.group, other.exit_code) for other in others] == [(run.group, 0)] * job.per_core
    for other in others:
        assert run.group
        for ordinal in range(8):
            holder = run if ordinal in (5, 6, 7, 0) else other
            assert holder.series(f"per_core/tag/{ordinal}") == [(step, tag + ordinal) for step, tag in common.tags(4)]


@pytest.mark.slow
def test_fabric_makes_one_run_whose_id_every_host_knows(tmp_path):
    job = Job(tmp_path, "fabric_launches.py", "tpu", "loggers", "named", layout="1x2", hosts=2, first_core=2).wait()
    for way in ("loggers", "named"):
        run = job.run(f"host1/{way}")
        assert run.series("tag") == common.tags(3) and run.exit_code == 0
        assert {(note["host"], note["version"]) for note in job.notes(way)} == {(1, run.id), (0, run.id)}
    assert len(job.runs) == 2


@pytest.fixture
def metadata(monkeypatch):
    from torch_xla._internal import tpu

    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    monkeypatch.setattr(tpu, "num_available_chips", lambda: 4)
    monkeypatch.setattr(tpu, "_get_metadata", mock.Mock())
    may_be_pod.cache_clear()
    yield tpu._get_metadata
    may_be_pod.cache_clear()


@pytest.mark.parametrize(
    ("answers", "pod"),
    [
        (["a:b:ip0", "WORKER_ID: '0'"], False),
        (["a:b:ip0,a:b:ip1", "WORKER_ID: '0'"], True),
        (["a:b:ip0", "MEGASCALE_NUM_SLICES: '2'"], True),
        ([OSError()], True),
    ],
)
def test_hosts_are_counted_over_all_slices(metadata, answers, pod):
    metadata.side_effect = answers
    assert may_be_pod() is pod


def test_hosts_are_not_counted_without_chips(metadata, monkeypatch):
    monkeypatch.setattr("torch_xla._internal.tpu.num_available_chips", lambda: 0)
    assert not may_be_pod() and metadata.call_count == 0


def test_a_silent_metadata_server_leaves_creation_to_the_writer(metadata, here, monkeypatch):
    from lightning_wandb_xla import XlaSafeWandbLogger

    answered = threading.Event()
    metadata.side_effect = lambda key: answered.wait()
    monkeypatch.setattr(timeouts, "count_hosts", 0.1)
    assert XlaSafeWandbLogger().version is None and metadata.call_count == 1
    answered.set()


@pytest.mark.slow
def test_a_run_that_wandb_refuses_ends_every_host_with_its_error(tmp_path):
    job = Job(tmp_path, "refused_login.py", layout="1x2", hosts=2).wait()
    errors = [note["error"] for note in job.notes("caught")]
    assert len(errors) == 2 and all("64" in error for error in errors) and "CollectiveError" not in job.output
