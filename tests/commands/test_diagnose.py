"""``emulate --diagnose`` as a gate in CI. Its findings are tested with those of ``health``."""

import json

import pytest
from harness import Job, script_named
from reports import line_of

pytestmark = pytest.mark.xla
READ, NAN = (line_of("endless.py", mark) for mark in ("read", "nan"))


def diagnose(folder, layout, way, *flags, code):
    job = Job(folder, "--diagnose", "--json", "new/found.json", *flags, script_named("endless.py"), way, layout=layout)
    assert job.wait(code).notes("went on") == []
    return job, json.loads((folder / "new/found.json").read_text())


def test_steps_ends_a_trainer_after_a_short_validation_and_the_costliest_finding_comes_first(tmp_path):
    job, report = diagnose(tmp_path, "2x1", "tpu", "--steps", 18, code=1)
    assert [finding["places"] for finding in report["findings"]] == [[NAN], [READ]]
    assert "was nan at step 9, and rank 1 had it first" in report["findings"][0]["text"]
    assert (report["training_steps"], report["unchecked"], len(job.notes("validated"))) == (18, None, 2 * 17)


@pytest.mark.slow
def test_an_ignored_place_is_no_finding(tmp_path):
    flags = ["--steps", 15, "--ignore", script_named("endless.py").parent / READ, "--ignore", "elsewhere"]
    assert diagnose(tmp_path, "1x1", "tpu1", *flags, code=0)[1]["findings"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("way", "steps", "said"), [("cpu", 20, "never used XLA"), ("fabric", 3, "too few")])
def test_a_check_that_checked_nothing_exits_with_2(tmp_path, way, steps, said):
    job, report = diagnose(tmp_path, "2x1", way, "--steps", steps, code=2)
    assert said in report["unchecked"] and said in job.output and "Traceback" not in job.output
