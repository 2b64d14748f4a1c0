import common
import pytest
from harness import Job, free_port


def assert_exact(job, way, cores, kind):
    run = job.run(way)
    assert run.series("tag", "_step") == run.series("tensor", "_step") == common.tags(4)
    assert [[step for step, _ in run.series(f"{k}/weight", "_step")] for k in ("gradients", "parameters")] == [
        [1, 3]
    ] * 2
    assert (run.project, run.config, run.exit_code) == ("p", {"lr": 0.1}, 0)
    assert sorted((n["index"], n["type"], n["id"]) for n in job.notes(way)) == [(i, kind, run.id) for i in range(cores)]
    assert "Traceback" not in job.output
    assert run.series("temporary", "_step") == [(step, 2 * tag) for step, tag in common.tags(4)]
    assert run.series("last", "_step") == [(4, 301)] and run.series("reduced") == []
    assert run.summary.get("lost_rows") == (1 if kind == "XLA" else None)
    left_out = [warning.split(":")[0] for warning in job.warnings if not warning.startswith("Rows that")]
    assert left_out == ["'reduced' is left out"] * 2 * (kind == "XLA")


def test_two_cpu_processes(tmp_path):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
        "--local-addr=127.0.0.1",
    ]
    # Accelerate reads the variable as it is imported, which the warm process may have done.
    job = Job(tmp_path, "accelerate_loop.py", "cpu", prefix=torchrun, env={"USE_TORCH_XLA": "0"}, cold=True).wait()
    assert_exact(job, "inside", 2, "MULTI_CPU")


@pytest.mark.xla
def test_notebook_launcher_on_tpu_threads(tmp_path):
    job = Job(tmp_path, "accelerate_loop.py", "tpu", layout="2x2").wait()
    for way in ("inside", "argument"):
        assert_exact(job, way, 4, "XLA")
