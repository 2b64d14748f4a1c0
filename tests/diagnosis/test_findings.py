"""What ``health`` says of slow steps, NaNs and replicas that differ, and what ``emulate --diagnose`` does."""

import json
import math
import re

import common
import pytest
import torch
from harness import ROOT, Job, free_port
from reports import alerts, findings, line_of

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.health import detector, diagnostics, nonfinite, replicas
from lightning_wandb_xla.health.causes import Step
from lightning_wandb_xla.health.detector import Counts, ProblemDetector
from lightning_wandb_xla.job.job import Job as Processes
from lightning_wandb_xla.job.run_info import RunInfo
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.testing import read_run
from lightning_wandb_xla.testing.emulator import diagnose
from lightning_wandb_xla.util.log import LoggingWarning, WarningCache
from lightning_wandb_xla.util.timeouts import timeouts

slow = pytest.mark.slow
#: For each loop of ``slow_loops.py``, its findings. ``{line}`` is the line that a comment marks with the loop's name.
LOOPS = {
    "healthy": [],
    "buckets": [],
    "shape": [
        r"in training \(\d+\.\d s of compiles so far\): {line} got float32\[14, 4\] after float32\[13, 4\]\. Pad each"
    ],
    "index": ["recompiling in training .*: {line} has a changing index, 13 after 12"],
    "argument": [r"recompiling in training .*: {line} gave roll the arguments \(14, 0\) after \(13, 0\)"],
    "depth": ["recompiling in training .*: {line} ran 13 times in one step, after 12"],
    "no_sync": ["no sync ends the step at {line}", r"reads a tensor in most steps of training \(item, 1 a step\)"],
    "installed": [rf"^forecaster.py:{n} reads a tensor .*{count} a step" for n, count in ((5, 2), (4, 1))],
    "ignored": ["^forecaster.py:4 reads"],
    "copy": [r"{line} reads a tensor in most steps of training \(cpu, 1 a step\)"],
    "mask": ["{line}: aten::nonzero falls back to the CPU"],
    "inference": [r"recompiling in evaluation .*: {line} got float32\[\d+, 4\]"],
    "test": ["{line} reads a tensor in most steps of evaluation"],
    "predict": [r"recompiling in evaluation .*: {line} \(in torch/nn/modules/linear.py:\d+\) got float32"],
    "compiled": ["Something reads a tensor in most steps of training.*TORCHDYNAMO_DISABLE=1"],
}


def traces(job, loop):
    """How many steps of one loop were traced."""
    notes = [json.loads(line) for line in job._notes.read_text().splitlines()]
    kinds = " ".join(note.get("name", note["kind"]) for note in notes if note["kind"] in ("loop", "stop"))
    return re.search(rf"\b{loop}\b((?: stop)*)", kinds)[1].count("stop")


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "slow_loops.py", *LOOPS, layout="1x1").wait()


@pytest.mark.xla
@pytest.mark.parametrize("loop", LOOPS)
def test_each_finding_names_the_line_once(loops, loop):
    found = findings(loops.run(loop))
    assert len(found) == len(LOOPS[loop]), found
    for text, pattern in zip(found, LOOPS[loop], strict=True):
        assert re.search(pattern.format(line=line_of("slow_loops.py", loop)), text), text
        assert loops.warnings.count(text) == 1 + ("forecaster.py:4" in text)


@pytest.mark.xla
def test_only_a_problem_is_traced_and_only_for_a_few_steps(loops):
    assert (traces(loops, "healthy"), traces(loops, "shape"), traces(loops, "copy")) == (0, 3, 3)
    assert len(loops.run("healthy").series("health/step_time")) >= 39


@pytest.mark.xla
def test_tracing_changes_no_number_and_no_graph(loops):
    note = loops.note("untouched")
    assert note["traced"] == note["untraced"] and note["traced"][1][0] == 0 and note["modes"] == 0


@pytest.mark.xla
def test_compiled_code_is_left_alone(loops):
    assert (loops.note("compiled")["frames"], traces(loops, "compiled")) == (1, 0)


@slow
@pytest.mark.xla
def test_a_healthy_job_on_threads_raises_no_alarm(tmp_path):
    job = Job(tmp_path, "slow_loops.py", "healthy_on_every_core", layout="1x2").wait()
    assert (job.warnings, job.notes("stop")) == ([], []) and len(job.run().series("health/step_time")) >= 19


@pytest.mark.parametrize(("compiling", "steps", "is_said"), [(12, 20, False), (19, 400, False), (18, 18, True)])
def test_compiles_that_level_off_are_no_finding_and_those_that_go_on_unseen_are(monkeypatch, compiling, steps, is_said):
    monkeypatch.setattr(detector, "has_compiled", lambda: True)  # so that it needs no trace
    monkeypatch.setattr(detector.counters, "compile_seconds", lambda: 6.5)
    found = []
    loop = ProblemDetector("training", found.append)
    for step in range(steps):
        loop.add_counts(Counts(step < compiling, 1, {}, None))
    loop.stop()
    assert ["(6.5 s of compiles so far): it did at steps 5, 6" in finding.text for finding in found] == [True] * is_said


def test_a_job_that_never_stops_compiling_hears_of_it_while_it_runs(monkeypatch):
    monkeypatch.setattr(detector, "has_compiled", lambda: False)  # another test may have
    monkeypatch.setattr(detector.counters, "compile_seconds", lambda: 6.5)
    found = []
    loop = ProblemDetector("training", found.append)
    for step in range(70):
        if loop.suspected:
            loop.add_traced(Step({}, True, True, "train.py:1"))
        loop.add_counts(Counts(step % 3 == 0, 1, {}, None))
    assert ["did not show" in finding.text for finding in found] == [True]


# Values that are not finite


@pytest.mark.parametrize(
    ("setup", "layout"), [pytest.param("tpu", "1x2", marks=[pytest.mark.xla, slow]), ("ddp_fork", None)]
)
def test_the_rank_that_had_a_nan_first_is_named_even_if_it_is_synced(tmp_path, setup, layout):
    job = Job(tmp_path, "spoilt.py", setup, "nan", "synced_nan", "unlogged_nan", layout=layout).wait()
    assert "was nan at step 2, and rank 1 had it first" in findings(job.run("unlogged_nan"))[0]
    for fault in ("nan", "synced_nan"):
        run = job.run(fault)
        parameter, value = [text for text in findings(run) if "non-finite" in text]
        assert f"'loss', logged at {line_of('spoilt.py', 'nan')}, was nan at step 2, and rank 1 had it first" in value
        assert parameter.endswith("is the gradient of 'linear.weight', at step 2.")
        assert alerts(run) == [f"{value} {parameter}"]


def test_a_nan_in_a_plain_loop_gets_one_alert_whatever_follows(here):
    with pytest.warns(LoggingWarning, match="'b', logged at test_findings.py") as caught:  # noqa: SIM117
        with XlaSafeWandbLogger(health=True) as logger:
            common.L.Fabric(accelerator="cpu", loggers=logger).setup(torch.nn.Linear(1, 1))
            for step in range(4):
                logger.log_metrics({"a": 1.0, "b": torch.tensor(1.0) / (step < 2), "text": "nan"}, step)
    assert len(caught) == len(alerts(read_run(here))) == 1 and "was inf at step 2" in str(caught[0].message)


def test_a_harmless_infinity_does_not_use_up_the_report_and_a_gap_is_named(here):
    with pytest.warns(LoggingWarning) as caught, XlaSafeWandbLogger(health=True) as logger:
        common.L.Fabric(accelerator="cpu", loggers=logger).setup(torch.nn.Linear(1, 1))
        torch.amp.GradScaler("cpu").scale(torch.ones(()))
        for step, norm in zip((0, 10, 20), (1.0, math.inf, math.nan), strict=True):
            logger.log_metrics({"best": math.inf, "grad_norm": norm, "loss": math.inf if step == 20 else 1.0}, step)
    (text,) = (str(one.message) for one in caught)
    assert re.search(r"'loss', .* was inf at step 20 \(it was last seen finite at step 10\)", text)


def test_the_line_is_that_of_the_model_that_is_training(here):
    class Second(common.Regression):
        def training_step(self, batch):
            self.log("tag", math.nan)  # second
            return self.loss(batch)

    with pytest.warns(LoggingWarning, match=line_of("test_findings.py", "second")):  # noqa: SIM117
        with XlaSafeWandbLogger(health=True) as logger:
            for model in (common.Regression(), Second()):
                common.trainer(logger).fit(model)


def test_a_failure_in_an_installed_model_names_its_line(here):
    library = {}
    source = "def training_step(self, batch):\n    raise KeyError"
    exec(compile(source, "/env/site-packages/models/net.py", "exec"), library)
    with pytest.raises(KeyError), XlaSafeWandbLogger() as logger:
        common.trainer(logger).fit(type("Net", (common.Regression,), library)())
    assert read_run(here).summary["failure"].endswith("(at models/net.py:2)")


def test_ranks_that_had_it_together_and_one_hosts_view_are_called_that():
    by_rank = {rank: [order, "'loss' was nan at step 9"] for rank, order in enumerate([4, 3, 3])}
    assert "and ranks 1, 2 had it by then, of this host's ranks." in nonfinite.value_finding(by_rank, False)


# Replicas


def test_replicas_that_differ_are_found_with_the_cause_and_equal_or_sharded_ones_are_not(tmp_path):
    job = Job(tmp_path, "spoilt.py", "ddp_fork", "unreduced", "seeds", "equal", "sharded").wait()
    (unreduced,), (seeds,) = (findings(job.run(fault)) for fault in ("unreduced", "seeds"))
    assert f"after 3 steps of the optimizer at {line_of('spoilt.py', 'replicas')}, cores 0 and 1" in unreduced
    assert "are not reduced" in unreduced and "from the start" in seeds and job.warnings == [unreduced, seeds]
    assert [len(job.run(fault).series("health/step_time")) for fault in ("equal", "sharded")] == [4, 4]


def test_only_the_same_optimizer_at_the_same_step_is_compared():
    def weights(name="a-0", **checks):
        sums = [(int(steps.removeprefix("at")), [total]) for steps, total in checks.items()]
        return {name: ("train.py:1", ["float32[2]"], sums)}

    assert replicas.finding({0: weights(at0=1, at3=2), 1: weights(at0=1, at100=3), 2: weights("a-1", at3=4)}) is None
    assert replicas.finding({0: weights(at3=2), 1: weights(at3=float("nan"))}) is None
    assert "cores 0 and 2" in replicas.finding({0: weights(at3=2), 1: weights(at3=2), 2: weights(at3=2.001)})


@pytest.mark.parametrize("is_other_host", [False, True])
def test_another_host_does_not_send_its_sums_with_each_step(tmp_path, monkeypatch, is_other_host):
    monkeypatch.setattr(timeouts, "remote_status", 0)
    job, rank = Processes(str(tmp_path), WarningCache()), Rank(1, 2, 0, 1)
    if is_other_host:
        job.host_run.publish(RunInfo(*[None] * len(RunInfo._fields)), None)
    optimizer, kept = torch.optim.SGD(torch.nn.Linear(2, 2).parameters()), []
    followed = diagnostics.RankDiagnostics(job, rank, print)
    for _ in range(4):
        optimizer.step()
        kept += job.own_status(rank).facts[replicas.WEIGHTS].values()
    followed.stop()
    assert list(map(bool, kept)) == [True, not is_other_host, not is_other_host, True]
    assert [steps for steps, _ in kept[-1][2]] == [0, 3]


# emulate --diagnose


def test_diagnose_knows_how_many_steps_it_takes():
    assert diagnose.ENOUGH_STEPS == 1 + detector.WARM_UP + detector.MOST_COMPILING_STEPS + detector.TRACED_STEPS


PLAIN = """
import os, sys, torch, torch_xla, torch_xla.core.xla_model as xm
def main(index, fault):
    torch.manual_seed(0), "RANK" in os.environ and torch.distributed.init_process_group("xla", "xla://")
    model = torch.nn.Linear(4, 1).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(16):
        loss = model(torch.full((2, 4), index + 2.0).to("xla")).square().mean()
        loss.backward()
        optimizer.step() if fault else xm.optimizer_step(optimizer)
        torch_xla.sync()
        if fault:
            loss.item()
torch_xla.launch(main, (sys.argv[1] == "faulty",), start_method="fork")
"""


@pytest.mark.xla
@pytest.mark.parametrize("way", ["one host", pytest.param("pod", marks=slow), pytest.param("torchrun", marks=slow)])
def test_diagnose_runs_a_script_without_wandb_and_fails_on_a_finding(tmp_path, way):
    (script := tmp_path / "plain.py").write_text(PLAIN)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    where = {
        "one host": {"layout": "2x1"},
        "pod": {"layout": "1x1", "hosts": 2},
        "torchrun": {"prefix": [*torchrun, "-m", "lightning_wandb_xla", "emulate", "--layout", "2x1"]},
    }[way]
    job = Job(tmp_path, "--diagnose", script, "faulty", **where).wait(1)
    assert job.output.count("2 findings in 16 steps of training") == 1 and job.runs == []
    assert "- plain.py:13 reads a tensor" in job.output and "optimizer at plain.py:10, cores 0 and 1" in job.output
    assert "No findings in 16 steps" in Job(tmp_path, "--diagnose", script, "healthy", **where).wait(0).output


@slow
@pytest.mark.xla
@pytest.mark.parametrize("script", ["train.py", "recipes/torchmetrics_on_xla.py"])
def test_the_examples_are_healthy(tmp_path, script):
    job = Job(tmp_path, "--diagnose", ROOT / "examples" / script, layout="2x1").wait(0)
    assert re.search(r"No findings in \d+ steps of training and [1-9]\d* of evaluation", job.output)


@slow
@pytest.mark.xla
def test_the_readme_shows_real_output(tmp_path):
    command, *shown = re.search(r"code:: console\n\n((?:    .*\n)+)", (ROOT / "README.rst").read_text())[1].splitlines()
    assert command.endswith("emulate --layout 2x1 --diagnose examples/diagnose.py read")
    output = Job(tmp_path, "--diagnose", ROOT / "examples/diagnose.py", "read", layout="2x1").wait(1).output
    assert "\n".join(line[4:] for line in shown) in output


@slow
@pytest.mark.xla
@pytest.mark.parametrize(
    ("fault", "code", "said"),
    [
        ("sleep", 0, "core 1 is behind: it is at step 3, in diagnose.py"),
        ("skip", 1, "core 1 may have skipped a collective"),
        ("extra", 1, r"core 1 is in all_reduce\(sum, int32\[2\]\) from diagnose.py"),
        ("uneven", 1, "Core 1 ran out of batches after 15, where core 0 had at least 16"),
        ("shapes", 0, r"recompiling in training .*: diagnose.py:\d+ .* got float32"),
        ("read", 0, r"diagnose.py:\d+ reads a tensor in most steps of training \(__bool__"),
        ("sync_dist", 0, r"diagnose.py:\d+ \(in lightning/.*\) reads a tensor .* \(sync_dist=True"),
        ("fallback", 0, r"diagnose.py:\d+ .*aten::_unique2"),
        ("validation", 0, r"recompiling in evaluation .*: diagnose.py:\d+"),
        ("nan", 0, "was nan at step 7, and rank 1 had it first"),
        ("seeds", 0, "They did so from the start"),
        ("unreduced", 0, "The gradients are not reduced"),
        ("torchmetrics", 0, r"diagnose.py:\d+: MeanMetric.compute\(\) is the value of one core's data alone"),
        ("loader", 0, r"Training waits for the data loader for \d+% of each step"),
    ],
)
def test_the_example(tmp_path, fault, code, said):
    job = Job(tmp_path, ROOT / "examples/diagnose.py", fault, layout="2x1").wait(code)
    assert re.search(said, job.output) and (code or len(job.warnings) == 1), job.warnings
