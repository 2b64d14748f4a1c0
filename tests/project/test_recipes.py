"""Runs each script of ``docs/recipes.rst`` with the real libraries, and reads back its runs."""

import re
import tempfile

import pytest
import torch
from harness import ROOT, Job, two_nodes

RECIPES = ROOT / "examples/recipes"
#: Whatever asks the web for something meets a closed port on this machine.
NO_WEB = {"http_proxy": "http://127.0.0.1:1", "https_proxy": "http://127.0.0.1:1", "no_proxy": "127.0.0.1,localhost"}
HUGGING_FACE = {**NO_WEB, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_TORCH_XLA": "0"}


def cook(folder, name, *args, env=None):
    job = Job(folder, RECIPES / name, *args, env=env).wait()
    assert job.warnings == []
    return job


def steps(run, key="train/loss", **axis):
    return [step for step, _ in run.series(key, **axis)]


def by_name(runs):
    return sorted(runs, key=lambda run: run.name)


def test_the_page_links_every_script_and_quotes_it_truly():
    page = (ROOT / "docs/recipes.rst").read_text()
    assert set(re.findall(r"<\.\./examples/recipes/(.+?)>", page)) == {file.name for file in RECIPES.glob("*.*")}
    sections = re.split(r"\n-{3,}\n", page)[1:]
    for section in sections:
        files = re.findall(r"<\.\./examples/recipes/(.+?)>", section)
        lines = {line.strip() for name in files for line in (RECIPES / name).read_text().splitlines()}
        quoted = {line.strip() for line in re.findall(r"^    (.+)", section, re.MULTILINE)}
        assert quoted and quoted <= lines
    assert len(sections) == 10


@pytest.mark.release
def test_hydra(tmp_path):
    runs = by_name(cook(tmp_path, "with_hydra.py", "--multirun", "lr=0.01,0.1").runs)
    for number, (run, lr) in enumerate(zip(runs, (0.01, 0.1), strict=True)):
        assert (run.name, run.tags, run.config["model"]["lr"], run.exit_code) == (f"lr-{lr}", ["hydra"], lr, 0)
        assert steps(run) == list(range(6)) and run.path.match(f"multirun/*/*/{number}/wandb/*")


@pytest.mark.release
def test_optuna(tmp_path):
    job = cook(tmp_path, "with_optuna.py")
    assert "Trial 1 pruned" in job.output
    assert [(len(steps(run)), run.exit_code, run.tags) for run in by_name(job.runs)] == [
        (18, 0, []),
        (6, 0, []),
        (18, 0, []),
    ]


@pytest.mark.release
def test_a_sweep_with_folds(tmp_path, server):
    cook(tmp_path, "sweep_with_folds.py", env=server.env)
    trials = [run for run in server.runs if run.job_type == "trial"]
    assert [(run.sweep, run.config) for run in trials] == [("sweep", {"lr": 0.1}), ("sweep", {"lr": 0.01})]
    for trial in trials:
        folds = [run for run in server.runs if run.group == trial.id]
        assert [(run.id, run.sweep, run.config, steps(run)) for run in folds] == [
            (f"{trial.id}-{fold}", "", trial.config, [0, 1, 2]) for fold in range(2)
        ]
        assert trial.summary["mean_loss"] == pytest.approx(sum(run.summary["val/loss"] for run in folds) / 2)
    assert [(run.project, run.exit_code) for run in server.runs] == [("recipes", 0)] * 6


@pytest.mark.release
def test_k_fold(tmp_path):
    runs = by_name(cook(tmp_path, "k_fold.py").runs)
    mean = pytest.approx(sum(run.summary["val/loss"] for run in runs) / 3)
    assert [(run.name, steps(run), run.summary["mean_loss"], run.exit_code) for run in runs] == [
        (f"fold-{fold}", [0, 1, 2, 3], mean, 0) for fold in range(3)
    ]


@pytest.mark.release
def test_hugging_face_in_lightning(tmp_path):
    run = cook(tmp_path, "hugging_face_in_lightning.py", env=HUGGING_FACE).run()
    assert (steps(run), run.config["n_embd"], run.exit_code) == ([0, 1, 2, 3], 8, 0)
    assert steps(run, "gradients/model.transformer.wte.weight") == [1, 3]


@pytest.mark.release
def test_the_hugging_face_trainer(tmp_path):
    run = cook(tmp_path, "hugging_face_trainer.py", env=HUGGING_FACE).run()
    assert steps(run, axis="train/global_step") == [1, 2, 3, 4]
    assert (run.name, run.config["n_embd"], run.summary["examples"], run.exit_code) == ("tiny-gpt", 8, 16, 0)


@pytest.mark.release
@pytest.mark.xla
def test_torchmetrics_on_xla(tmp_path):
    job = Job(tmp_path, RECIPES / "torchmetrics_on_xla.py", layout="2x2").wait()
    assert (job.run().summary["val/accuracy"], job.run().summary["val/error"], job.warnings) == (0.25, 0.75, [])


@pytest.mark.release
def test_fabric_with_fsdp2_resumes_on_two_nodes(tmp_path, server):
    for steps in (6, 8):
        jobs = two_nodes(tmp_path, RECIPES / "fabric_fsdp2.py", tmp_path / "saved", "--steps", steps, env=server.env)
        assert [job.wait().warnings for job in jobs] == [[], []]
    (run,) = server.runs
    losses = run.series("train/loss")
    assert [step for step, _ in losses] == [*range(6), *range(4, 8)] and losses[4:6] == losses[6:8]
    assert len(run.series("gradients_norm/0.weight")) == 5 and (run.exit_code, run.tags) == (0, [])
    assert torch.load(tmp_path / "saved/step-00000008/meta.pt", weights_only=True).lightning_wandb_xla["id"] == run.id


@pytest.mark.release
def test_ray_tune(tmp_path):
    # Even with usage statistics off, Ray asks three clouds' metadata servers where it is, unless it finds this file.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets go there, and their paths have a limit.
        job = cook(tmp_path, "with_ray_tune.py", env={**NO_WEB, "HOME": str(tmp_path), "RAY_TMPDIR": short})
    assert "Best: {'lr': 0.1}" in job.output
    assert [(run.name, run.config, steps(run), run.exit_code) for run in by_name(job.runs)] == [
        (f"lr-{lr}", {"lr": lr}, list(range(6)), 0) for lr in (0.01, 0.1)
    ]


@pytest.mark.release
def test_unit_testing(tmp_path):
    (tmp_path / "pytest.ini").touch()
    options = ["-c", tmp_path / "pytest.ini", "-p", "no:cacheprovider", "--basetemp", tmp_path / "temporary"]
    # As on a CI machine: online by default, with no key. A run that escaped the three ways would fail to log in.
    job = Job(tmp_path, "-m", "pytest", *options, RECIPES / "unit_testing.py", env={"WANDB_MODE": "online"}).wait()
    assert "3 passed" in job.output and len(job.runs) == 1
