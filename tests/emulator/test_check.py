import importlib.util
import json

import pytest
from harness import QUICK_COMPILER, STEP, Job

from lightning_wandb_xla.testing import Run, check, read_runs

COMMAND = {"prefix": ["-m", "lightning_wandb_xla"]}


@pytest.mark.slow
def test_it_passes_and_stays_offline(tmp_path, server):
    report = json.loads(Job(tmp_path, "check", "--json", env=server.env | QUICK_COMPILER, **COMMAND).wait().output)
    expected = ("emulator", "4x2", 8) if importlib.util.find_spec("torch_xla") else ("cpu", "2x1", 2)
    assert (report["hardware"], report["layout"], len(report["cores"])) == expected
    assert (
        report["passed"]
        and len(report["guarantees"]) == 11 + (expected[0] == "emulator")
        and 0.5 < report["step_time_ratio"] < 50  # only that it was measured
        and report["versions"]["wandb"]
    )
    assert report["mode"] == "offline" and server.runs == []


def test_a_failure_exits_non_zero_and_shows_no_key(tmp_path, server):
    env = {**server.env, "WANDB_API_KEY": "secret but malformed"}
    output = Job(tmp_path, "check", "--online", env=env, **COMMAND).wait(1).output
    assert "FAIL  the job ends" in output and "pass  " not in output and "API key" in output and "secret" not in output


@pytest.mark.xla
def test_a_graph_that_one_thread_runs_alone_is_found(tmp_path):
    Job(tmp_path, "check_with_a_peek.py", layout="1x2").wait()
    cores = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("core-*"))]
    found = check.judge(0, read_runs(tmp_path), cores, json.loads((tmp_path / "main").read_text()))
    assert [name for name, held in found.items() if not held] == ["all cores run the same graphs in the training loop"]
    assert len(cores[1]["graphs"]) == len(cores[0]["graphs"]) + 1


def test_keys_are_redacted(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "mine")
    assert check.redact(f"a mine b {'a1' * 20} c wandb_v1_X_y d") == "a <key> b <key> c <key> d"


def good():
    rows = [{STEP: step, "tag": check.tag(step, 0), "count": 2 * step + 2} for step in range(check.STEPS)]
    rows += [{STEP: step, f"per_core/tag/{i}": check.tag(step, i)} for step in range(check.STEPS) for i in range(2)]
    rows += [{STEP: 3, "gradients/linear.weight": {}}, {STEP: 7, "gradients/linear.weight": {}}, {"test": 1}]
    cores = [{"ordinal": i, "rank": i, "writes": i == 0, "run": "r", "bias": 1} for i in range(2)]
    cores = [{**core, "graphs": ["step"] * check.STEPS} for core in cores]
    return [Run(id="r", exit_code=0, history=rows)], cores, {"run": "r", "bias": 1}


@pytest.mark.parametrize(
    ("spoil", "guarantee"),
    [
        (lambda runs, cores, launcher: runs.append(Run()), "one run"),
        (lambda runs, cores, launcher: runs[0].history.append({STEP: 0, "tag": 0}), "each step"),
        (lambda runs, cores, launcher: runs[0].history[3].update(count=10), "a value that changes"),
        (lambda runs, cores, launcher: runs[0].history.pop(9), "per_core"),
        (lambda runs, cores, launcher: runs[0].history.pop(-2), "watch"),
        (lambda runs, cores, launcher: runs[0].history.pop(), "test()"),
        (lambda runs, cores, launcher: cores[1].update(rank=0), "each core's rank"),
        (lambda runs, cores, launcher: cores[1].update(writes=True), "only ordinal 0"),
        (lambda runs, cores, launcher: cores[1].update(run=None), "every core"),
        (lambda runs, cores, launcher: launcher.update(bias=0), "the launcher gets"),
        (lambda runs, cores, launcher: cores[1]["graphs"].append("read"), "all cores run the same graphs"),
        (lambda runs, cores, launcher: [core["graphs"].clear() for core in cores], "all cores run the same graphs"),
    ],
)
def test_each_guarantee_can_fail_alone(spoil, guarantee):
    spoil(*(evidence := good()))
    (failed,) = (name for name, held in check.judge(0, *evidence).items() if not held)
    assert failed.startswith(guarantee)
