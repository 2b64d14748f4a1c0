"""Two nodes of one CPU rank each, started from outside; and processes that are jobs of their own."""

import json

import common
import pytest
from harness import Job, free_port, until

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.testing import read_run


def variables(cluster, node, folder):
    (folder / "ranks").write_text("launch-node\n127.0.0.1\nlocalhost\n")
    slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 1, "PROCID": node, "LOCALID": 0, "NODEID": node, "JOB_NAME": "job"}
    jsm = {"RANK": node, "LOCAL_RANK": 0, "SIZE": 2}
    return {
        "torchrun": {},
        "node-rank": {"NODE_RANK": node},
        "mpi": {"OMPI_COMM_WORLD_RANK": node},
        "slurm": {f"SLURM_{name}": value for name, value in slurm.items()},
        "lsf": {"LSB_JOBID": 1, "LSB_DJOB_RANKFILE": folder / "ranks"}
        | {f"JSM_NAMESPACE_{k}": v for k, v in jsm.items()},
    }[cluster]


@pytest.mark.parametrize(
    "cluster",
    ["slurm", *(pytest.param(one, marks=pytest.mark.slow) for one in ("torchrun", "mpi", "lsf", "node-rank"))],
)
def test_one_run_on_two_nodes(tmp_path, cluster):
    port, jobs = free_port(), []
    per_core = cluster == "torchrun"
    for node in range(2):
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **variables(cluster, node, tmp_path)}
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}", f"--master-port={port}"]
        arguments = ["--setup", "ddp", "--trainer", '{"devices": 1, "num_nodes": 2}', "--cluster", cluster]
        arguments += ["--logger", json.dumps({"per_core": per_core}), "--then", "test"]
        env = {name: str(value) for name, value in env.items()}
        prefix = [*torchrun, "--local-addr=127.0.0.1"] if cluster == "torchrun" else []
        jobs.append(Job(tmp_path / str(node), "fit.py", *arguments, env=env, prefix=prefix))
    first, second = (job.wait() for job in jobs)
    run = first.run()
    assert run.series("tag") == common.tags(4) and len(run.series("row_before")) == 1 and run.exit_code == 0
    assert [job.note("core")["version"] for job in jobs] == [run.id] * 2
    host_runs = [(one.group, one.exit_code, len(one.series("per_core/tag/1"))) for one in second.runs]
    assert host_runs == [(run.id, 0, 4)] * per_core and run.group == run.id * per_core


def test_an_independent_slurm_task_logs_its_own_run(tmp_path):
    run = Job(tmp_path, "fit.py", env={"SLURM_PROCID": "3", "SLURM_LOCALID": "3"}).wait().run()
    assert run.series("tag") == common.tags(4) and run.exit_code == 0
    assert run.config.items() >= {"before": 1, "also_before": 2, "lr": 0.1}.items()


@pytest.mark.slow
def test_children_and_processes_without_a_strategy(tmp_path):
    job = Job(tmp_path, "trials_as_own_jobs.py").wait()
    for name in ("process-0", "process-1", "spawn-0", "spawn-1", "parent", "fabric"):
        run = job.run(name)
        assert (run.config["name"], run.series("tag"), run.exit_code) == (name, common.tags(4), 0)
    assert job.run("node-1").series("tag") == common.tags(1)  # Lightning does not read NODE_RANK, so its rank is 0
    assert len(job.runs) == 7  # and none for rank-3


def test_stages_after_a_ddp_fit(tmp_path):
    job = Job(tmp_path, "after_ddp.py").wait()
    until(lambda: not job.processes(), 60)  # Lightning does not wait for rank 1, whose note we need
    assert job.run("first").series("tag") == job.run("second").series("tag") == common.tags(4)
    assert [note["version"] for note in job.notes("second")] == [job.run("second").id] * 2
    assert len(job.run("lone").series("test")) == 1
    assert len(job.warnings) == 1 and "has been finished" in job.warnings[0]


def test_one_more_logger_on_rank_0_gives_the_others_the_right_run(tmp_path):
    job = Job(tmp_path, "uneven_loggers.py").wait()
    for name in ("first", "second"):
        assert [note["version"] for note in job.notes(name)] == [job.run(name).id] * 2


@pytest.mark.parametrize(
    ("variables", "has_run"),
    [
        *(({name: "1"}, False) for name in ("RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")),
        *(({name: "1"}, False) for name in ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK")),
        ({"RANK": "0", "SLURM_PROCID": "00", "NODE_RANK": "0"}, True),
    ],
)
def test_only_a_process_that_may_be_rank_0_creates_the_run_early(here, monkeypatch, variables, has_run):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (XlaSafeWandbLogger().version is not None) == has_run


def test_one_node_with_a_node_rank_gets_no_group(here, monkeypatch):
    monkeypatch.setenv("NODE_RANK", "0")
    with XlaSafeWandbLogger(per_core=True) as logger:
        common.trainer(logger).fit(common.Regression())
    assert read_run(here).group == ""
