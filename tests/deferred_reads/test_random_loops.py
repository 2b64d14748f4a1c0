"""The oracle for exactness: random training loops give the same with our logger as with one that reads at once."""

import pytest
from harness import STEP, Job

pytestmark = pytest.mark.xla
#: For each layout, its seeds.
SUITES = [
    ([], {"1x1": range(0, 12)}),
    ([pytest.mark.slow], {"2x1": range(42, 44)}),
    ([pytest.mark.release], {"1x1": range(12, 40), "2x1": range(44, 47)}),
]
CASES = [
    pytest.param(layout, seeds, seed, id=f"{layout}-{seed}", marks=marks)
    for marks, suite in SUITES
    for layout, seeds in suite.items()
    for seed in seeds
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    jobs = {}

    def job(layout, seeds):
        if seeds not in jobs:
            jobs[seeds] = Job(tmp_path_factory.mktemp("job"), "random_loops.py", seeds.start, seeds.stop, layout=layout)
        return jobs[seeds].wait()

    return job


def close(value):
    return pytest.approx(value, rel=1e-4, abs=1e-5)


def logged(run, seed):
    """Each of the loop's values, in order, with its step."""
    found = [(row[STEP], key, row[key]) for row in run.history for key in sorted(row) if key.startswith(f"{seed}/")]
    return [(step, key, value["inside"] if isinstance(value, dict) else value) for step, key, value in found]


@pytest.mark.parametrize(("layout", "seeds", "seed"), CASES)
def test_rows_weights_and_random_numbers(trained, layout, seeds, seed):
    job = trained(layout, seeds)
    expected, found = (logged(job.run(kind), seed) for kind in ("reference", "ours"))
    assert expected and found == [(step, key, close(value)) for step, key, value in expected]
    theirs, ours = (sorted(job.notes(f"{kind} {seed}"), key=lambda n: n["ordinal"]) for kind in ("reference", "ours"))
    assert len(ours) == len(theirs) == int(layout[0])
    for reference, note in zip(theirs, ours, strict=True):
        assert note["weights"] == close(reference["weights"]) and note["drawn"] == reference["drawn"]
        assert note["spy"] == [close(call) for call in reference["spy"]]
    history, name = job.run("ours").history, f"{seed}.0.weight"
    norms = [v for row in history for key, v in row.items() if key.startswith("gradients_norm/") and key.endswith(name)]
    assert norms == close(theirs[0]["norms"]) and job.warnings == []
