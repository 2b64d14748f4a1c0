"""Logging costs no blocking read in the scripts that people write, and everyone gets what they got before."""

import pytest
from harness import Job, without_times

pytestmark = pytest.mark.xla
STEPS = 2
#: The transfers a step of the writer and of the other core.
FREE = {"plain": [1, 0], "tqdm": [1, 0], "rich": [1, 0], "tqdm+csv": [1, 1], "fabric": [1, 0], "fabric+csv": [1, 1]}
FREE["fabric-pending"] = [1, 0]
UNDEFERRED = ["tqdm+csv-undeferred", "fabric+csv-undeferred"]


def by_core(job, kind):
    return sorted(job.notes(kind), key=lambda note: note["ordinal"])


@pytest.fixture(scope="module")
def counted(tmp_path_factory):
    scenarios = ["none", "fabric-none", "fabric-alone", *FREE, *UNDEFERRED]
    return Job(tmp_path_factory.mktemp("job"), "bar_and_other_loggers.py", *scenarios, layout="2x1").wait()


@pytest.mark.parametrize("scenario", FREE)
def test_no_blocking_read_the_same_training_graph_and_one_copy_for_all_readers(counted, scenario):
    base = by_core(counted, "fabric-none" if scenario.startswith("fabric") else "none")[0]
    assert (base["transfers"], base["executions"], len(base["graphs"])) == (0, STEPS, STEPS)
    for note, transfers in zip(by_core(counted, scenario), FREE[scenario], strict=True):
        assert (note["blocking"], note["transfers"], note["compiles"]) == (0, transfers * STEPS, 0)
        assert note["executions"] == 2 * STEPS
        assert note["graphs"] == by_core(counted, scenario)[0]["graphs"]
        assert [graph for graph in note["graphs"] if graph in base["graphs"]] == base["graphs"] or "pending" in scenario


def test_fabric_log_under_a_rank_check_leaves_the_training_graph_alone(counted):
    (base, _), (writer, other) = (by_core(counted, name) for name in ("fabric-none", "fabric-alone"))
    assert other["graphs"] == base["graphs"] == [graph for graph in writer["graphs"] if graph in base["graphs"]]
    assert writer["blocking"] == 0
    rows = [[row["m0"] for row in counted.run(name).history] for name in ("fabric-alone", "fabric-pending")]
    assert rows[0] == rows[1] == pytest.approx([row["m0"] + 3 for row in counted.run("fabric").history])


@pytest.mark.parametrize("scenario", UNDEFERRED)
def test_defer_metrics_turns_it_off_and_changes_no_row(counted, scenario):
    assert all(note["blocking"] >= 5 * STEPS for note in by_core(counted, scenario))
    folders = [scenario, scenario.removesuffix("-undeferred")]
    then, now = (without_times(counted.run(folder).history) for folder in folders)
    assert now == then and len(now) >= 6
    then, now = (next(counted.folder.glob(f"{folder}/*/*/metrics.csv")).read_text() for folder in folders)
    assert now == then and len(now.splitlines()) > 6 and counted.warnings == []


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    scenarios = ["at-once", "prompt", "held", "failing"]
    return Job(tmp_path_factory.mktemp("job"), "bar_and_other_loggers.py", *scenarios, layout="1x2").wait()


@pytest.mark.parametrize("reads", ["prompt", "held"])
def test_another_logger_gets_the_same_calls_on_its_own_cores_thread(job, reads):
    then, now = ([note["calls"] for note in by_core(job, f"spy {name}")] for name in ("at-once", reads))
    assert now == then and now[0] != now[1] and len(now[0]) > 40
    assert [note["is_own"] for note in job.notes(f"spy {reads}")] == [True, True]


@pytest.mark.parametrize("reads", ["prompt", "held"])
def test_our_rows_keep_their_place(job, reads):
    then, now = (without_times(job.run(name).history) for name in ("at-once", reads))
    assert now == then and sum("direct" in row for row in now) == 2 and sum("tag" in row for row in now) == 8


@pytest.mark.parametrize("reads", ["prompt", "held"])
def test_callbacks_and_the_epochs_end_see_exact_values_on_every_core(job, reads):
    for then, now in zip(by_core(job, "bar at-once"), by_core(job, f"bar {reads}"), strict=True):
        assert now["seen"] == then["seen"]
    then, now = (by_core(job, f"bar {name}")[0]["shown"] for name in ("at-once", reads))
    ends = [index - 1 for index, shown in enumerate(then) if shown == "end"]
    assert [now[end] for end in ends] == [then[end] for end in ends] and now[ends[1]]["tag"] == 700


def test_the_bar_is_one_step_behind(job):
    then, now = (by_core(job, f"bar {name}")[0]["shown"][:4] for name in ("at-once", "prompt"))
    assert [[shown.get("tag") for shown in one] for one in (then, now)] == [[0, 100, 200, 300], [0, 0, 100, 200]]


def test_fabric_refuses_what_it_did_and_a_failure_loses_no_row(job):
    assert "does not contain a single element" in job.notes("many")[0]["error"] and job.notes("failed")
    assert job.run("failing").series("tag") == [(0, 2), (1, 3), (2, 4)] and job.warnings == []
