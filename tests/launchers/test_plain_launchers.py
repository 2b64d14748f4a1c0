import pickle
import sys

import common
import pytest
from harness import Job


@pytest.fixture(scope="module")
def on_xla(tmp_path_factory):
    ways = ("xmp-inside", "xmp", "launch", "shared", "failing", "outlived")
    return Job(tmp_path_factory.mktemp("job"), "plain_launchers.py", *ways, layout="2x2").wait()


def assert_exact(run):
    assert run.series("tag") == common.tags(3)
    assert run.config == {"config_0": 1} and run.exit_code == 0


@pytest.mark.xla
@pytest.mark.parametrize("way", ["xmp-inside", "xmp", "launch"])
@pytest.mark.slow
def test_torch_xlas_launchers(on_xla, way):
    assert_exact(on_xla.run(way))
    assert [note["version"] for note in on_xla.notes(f"version {way}")] == [on_xla.run(way).id] * 4


@pytest.mark.xla
@pytest.mark.slow
def test_a_thread_that_logs_after_its_core_has_left_fails_nothing(on_xla):
    run = on_xla.run("outlived")
    assert (run.summary["late"], run.exit_code) == (0, 0) and on_xla.warnings == []


@pytest.mark.xla
@pytest.mark.slow
def test_the_writers_arguments_count(on_xla):
    assert on_xla.run("xmp-inside").notes == "from 0"


@pytest.mark.slow
def test_torch_multiprocessing_spawn(tmp_path):
    job = Job(tmp_path, "plain_launchers.py", "torch-inside", "torch").wait()
    assert_exact(job.run("torch"))
    assert_exact(job.run("torch-inside"))


@pytest.mark.xla
@pytest.mark.slow
def test_a_model_that_two_threads_share_is_named_with_its_cure(on_xla):
    error = on_xla.note("shared")["error"]
    assert "share one Linear object" in error and "copy.deepcopy(model)" in error


@pytest.mark.xla
@pytest.mark.slow
def test_a_caught_failure_of_a_core_that_never_logged_fails_the_run(on_xla):
    run = on_xla.run("failing")
    assert run.exit_code == 1 and run.summary["failure"].startswith("core 1: ValueError: boom (at plain_launchers.py:")


def test_a_logger_whose_run_cannot_be_reached_says_so_at_once(tmp_path, here, monkeypatch):
    import wandb

    script = "import pickle, lightning_wandb_xla as x; pickle.dump(x.XlaSafeWandbLogger(id='gone'), open('l', 'wb'))"
    Job(tmp_path, script, prefix=["-c"]).wait()
    logger = pickle.loads((tmp_path / "l").read_bytes())
    monkeypatch.setattr(wandb, "_attach", lambda *_: sys.exit("attaching would take 10 s to fail"))
    with pytest.raises(RuntimeError, match="Cannot reach W&B run gone.*has ended.*pass id='gone'"):
        logger.log_metrics({"a": 1})
