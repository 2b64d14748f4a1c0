import csv

import common
import pytest
from harness import Job

from lightning_wandb_xla.testing import emulate

WEIGHTS = pytest.approx(common.sgd_by_hand(epochs=1)[0], abs=1e-5)
pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    command = ["-m", "without_our_logger", "--layout", "its own"]
    return Job(tmp_path_factory.mktemp("job"), *command, layout="v3-8").wait()


def test_a_module_gets_its_own_arguments(job):
    assert job.note("arguments")["argv"] == ["--layout", "its own"]


def test_the_stock_logger_fails(job):
    assert "attach" in job.note("stock")["error"]


def test_replicas_end_with_the_weights_of_sgd_by_hand(job):
    assert [note["weights"] for note in job.notes("untouched")] == [WEIGHTS] * 8


def test_a_mismatched_or_abandoned_collective_is_an_error(job):
    assert job.note("mismatched")["error"].startswith("CollectiveError: Mismatched collective")
    assert job.note("abandoned")["error"] == "CollectiveError: Abandoned collective: core 2 returned."


def test_the_callback_alone_makes_any_logger_exact(job):
    assert sorted((note["ordinal"], note["rank"]) for note in job.notes("callback")) == [(i, i) for i in range(8)]
    (version,) = job.folder.glob("csv/*/*")
    with (version / "metrics.csv").open() as file:
        assert [(int(row["step"]), float(row["tag"])) for row in csv.DictReader(file) if row["tag"]] == common.tags(4)
    assert job.note("callback launcher")["weights"] == WEIGHTS


def test_other_jobs_keep_lightnings_behaviour(job):
    """It also fails once Lightning mends either fault, and the patch in ``upstream/lightning.py`` can go."""
    notes = job.notes("untouched")
    assert {note["type"] for note in notes} == {"int"} and len({note["rank"] for note in notes}) == 4
    assert job.note("untouched launcher")["weights"] == [0, 0, 0, 0]


def test_v5e_is_eight_processes(tmp_path):
    script = tmp_path / "count.py"
    script.write_text(
        "import os, torch_xla.distributed.xla_multiprocessing as xmp\n"
        "def work(index): os.write(1, f'core {index} {os.getpid()}\\n'.encode())\n"
        "xmp.spawn(work, start_method='fork')\n"
    )
    lines = [
        line.split() for line in Job(tmp_path, script, layout="v5e-8").wait().output.splitlines() if "core" in line
    ]
    assert sorted(int(line[1]) for line in lines) == list(range(8)) and len({line[2] for line in lines}) == 8


def test_bad_layouts_name_the_cure():
    with pytest.raises(ValueError, match="Unknown layout 'v9'. Use v2-8"):
        emulate("v9")
    with pytest.raises(ValueError, match="There are 4 cores"):
        emulate("2x2", first_core=4)
