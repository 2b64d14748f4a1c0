import common
import pytest
from harness import Job, xla

WAYS = ("inside", "loggers", "argument")  # "inside" first, while the launcher has never seen a logger
SETUPS = [
    xla(("2x2", "tpu", 4), id="2x2"),
    xla(("2x1", "tpu", 2), id="2x1", slow=True),
    pytest.param((None, "ddp_spawn", 2), marks=pytest.mark.slow),
    (None, "ddp", 2),
]


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: setup[1])
def job(request, tmp_path_factory):
    layout, setup, cores = request.param
    job = Job(tmp_path_factory.mktemp("job"), "fabric_launches.py", setup, *WAYS, layout=layout).wait()
    job.cores = cores
    return job


@pytest.mark.parametrize("way", WAYS)
def test_one_run_with_the_writers_rows(job, way):
    run = job.run(way)
    assert run.series("tag") == common.tags(3)
    assert run.config == {"seed": 7, "plain_0": 1} and run.exit_code == 0


@pytest.mark.parametrize("way", WAYS)
def test_no_row_is_lost_when_a_worker_leaves_straight_after_logging(job, way):
    assert job.run(way).series("burst") == [(row, row) for row in range(2000)]


@pytest.mark.parametrize("way", WAYS)
def test_every_core_knows_the_run_and_its_own_rank(job, way):
    run, notes = job.run(way), job.notes(way)
    assert {(n["version"], n["name"], n["dir"], n["seed"]) for n in notes} == {
        (run.id, way, str(run.path / "files"), 7)
    }
    assert sorted((note["ordinal"], note["rank"]) for note in notes) == [(i, i) for i in range(job.cores)]


def test_the_launcher_gets_the_first_cores_return_value(job):
    assert [note["result"] for note in job.notes("returned") if note["pid"] == job.process.pid] == [0, 0, 0]


def test_nothing_is_said(job):
    assert "Traceback" not in job.output and job.warnings == []
