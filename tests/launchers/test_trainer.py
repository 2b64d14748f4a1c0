"""One job on each set-up, judged by its run file."""

import csv
from pathlib import Path

import common
import pytest
from harness import Job, until, xla

SETUPS = [  # layout, arguments, cores
    xla(("v3-8", ["tpu", "0"], 8), id="4x2-writer-last"),
    xla(("2x2", ["tpu", "1"], 4), id="2x2-sibling-last", slow=True),
    xla(("v4-8", ["tpu"], 4), id="4x1", slow=True),
    xla(("1x8", ["tpu", "7"], 8), id="1x8", slow=True),
    xla(("1x1", ["tpu1"], 1), id="one-xla-device"),
    pytest.param((None, ["ddp_fork"], 2), id="ddp_fork"),
    *(pytest.param((None, [name], 2), id=name, marks=pytest.mark.slow) for name in ("ddp", "ddp_spawn")),
    pytest.param((None, ["cpu"], 1), id="one-cpu"),
]
WEIGHTS, LOSS = common.sgd_by_hand(epochs=2)


@pytest.fixture(scope="module", params=SETUPS)
def job(request, tmp_path_factory):
    layout, args, cores = request.param
    cold = args[0] == "ddp"  # other tests fork these ranks, so here they import for themselves
    job = Job(tmp_path_factory.mktemp("job"), "trainer_on_every_core.py", *args, layout=layout, cold=cold).wait()
    job.cores, job.threaded, job.setup = cores, layout in ("v3-8", "2x2", "1x8"), args[0]
    if job.setup == "ddp":  # Lightning does not wait for the ranks that it starts
        ranks = {note["pid"] for note in job.notes("core")}
        until(lambda: ranks.isdisjoint(process.pid for process in job.processes()), 60)
    return job


@pytest.fixture(scope="module")
def run(job):
    return job.run()


def test_one_run_has_each_step_once_with_ordinal_zeros_value(run):
    assert run.series("tag") == common.tags(8)
    assert run.exit_code == 0


def test_nothing_is_said_in_ordinary_use(job):
    for noise in ("Traceback", "wandb: WARNING", "wandb: ERROR"):
        assert noise not in job.output.replace(common.OFFLINE_RESUME, "")
    assert job.warnings == []


def test_later_stages_score_the_trained_model_in_the_same_run(run):
    assert len(run.series("val")) == 3
    assert [run.series("val")[-1][1], run.series("test")[0][1]] == pytest.approx([LOSS, LOSS], abs=1e-5)


def test_replicas_and_launcher_end_with_the_weights_of_sgd_by_hand(job):
    found = [note["values"] for note in job.notes("weights")] + [job.note("launcher")["weights"]]
    assert found == [pytest.approx(WEIGHTS, abs=1e-5)] * (job.cores + 1)


def test_the_launcher_gets_the_first_cores_metrics(job):
    assert job.note("launcher")["tag"] == 700


def test_the_version_is_the_same_everywhere_and_names_the_checkpoint_folder(job, run):
    assert {note["version"] for kind in ("module", "core", "launcher") for note in job.notes(kind)} == {run.id}
    best = job.folder / job.note("launcher")["best"]
    assert best.is_file() and best.parent == job.folder / "out" / "p" / run.id / "checkpoints"


def test_one_init_and_one_attach_a_stage_by_the_writer(job):
    assert job.note("init")["pid"] == job.process.pid
    attached = [note["pid"] for note in job.notes("_attach")]
    if job.setup in ("tpu", "ddp_spawn", "ddp_fork"):
        (writer,) = (note["pid"] for note in job.notes("core") if note["ordinal"] == 0)
        assert len(attached) == len(set(attached)) == 4 and attached[0] == writer
    else:
        assert attached == []


def test_rank_follows_the_thread(job):
    cores = sorted(job.notes("core"), key=lambda note: note["ordinal"])
    assert [note["rank"] for note in cores] == [note["helper"] for note in cores] == list(range(job.cores))
    assert {note["plain"] for note in cores} == {not job.threaded}
    assert len(job.notes("once")) == 1
    assert [f"warned by {rank}" in job.output for rank in range(job.cores)] == [True] + [False] * (job.cores - 1)


def test_a_backward_hook_belongs_to_its_core(job, run):
    assert sorted((note["ordinal"], note["rank"]) for note in job.notes("backward")) == [
        (i, i) for i in range(job.cores)
    ]
    assert [value for _, value in run.series("in_backward")] == [1]


def test_threads_that_build_loaders_together_leave_the_class_as_it_was(job):
    assert [note["restored"] for note in job.notes("loader")] == [True] * job.cores


def test_other_loggers_write_one_version_and_each_row_once(job):
    assert [path.name for name in ("csv", "tb") for path in job.folder.glob(f"{name}/*/*")] == ["version_0"] * 2
    with (job.folder / "csv/lightning_logs/version_0/metrics.csv").open() as file:
        assert [(int(row["step"]), float(row["tag"])) for row in csv.DictReader(file) if row["tag"]] == common.tags(8)


def test_every_rank_knows_the_run(job, run):
    seen = {(note["id"], note["name"], Path(note["dir"]), note["seed"]) for note in job.notes("core")}
    assert seen == {(run.id, "the-name", run.path / "files", 7)}
    assert [note["ordinal"] for note in job.notes("core") if note["has_run"]] == [0]


def test_only_the_writers_writes_are_recorded(run):
    assert run.config == {"seed": 7, "early": 1, "lr": 0.1, "in_prepare_data": 0, "config_0": 1, "plain_0": 1}
    assert [key for key in run.summary if key.startswith("summary_")] == ["summary_0"]
    assert [[value for _, value in run.series(key)] for key in ("direct", "plain", "from_loader")] == [[0], [0], []]


def test_media_lands_in_the_runs_folder(job, run):
    ((_, image),), ((_, audio),), ((_, text),) = (run.series(key) for key in ("image", "audio", "text"))
    for name in (image["filenames"][0], audio["audio"][0]["path"], text["path"]):
        assert (run.path / "files" / name).is_file() and name in run.files
    assert run.path.parent == job.folder / "out" / "wandb" and not (job.folder / "wandb").exists()


def test_the_console_has_the_writers_prints_once(job, run):
    assert "\n".join(run.console).count("printed by") == "\n".join(run.console).count("printed by 0") == 1
    assert job.output.count("printed by") == job.cores and "from a loader" in job.output


def test_the_best_checkpoint_is_uploaded_once(job, run):
    (model,) = (artifact for artifact in run.artifacts if artifact["type"] == "model")
    assert model["name"] == f"model-{run.id}" and set(model["aliases"]) == {"best", "latest"}
    assert model["metadata"]["original_filename"] == Path(job.note("launcher")["best"]).name


@pytest.mark.xla
def test_sibling_threads_fork_in_turn(tmp_path):
    job = Job(tmp_path, "sibling_forks.py", layout="1x2").wait()
    assert [note["overlapped"] for note in job.notes("with")] == [False] * 2
    assert any(note["overlapped"] for note in job.notes("without"))


def test_no_process_is_left(job):
    assert [process for process in job.processes() if "resource_tracker" not in " ".join(process.cmdline())] == []
