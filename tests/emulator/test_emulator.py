import csv
import types

import common
import pytest
import torch
from harness import Job, free_port, script_named

from lightning_wandb_xla.testing import emulate
from lightning_wandb_xla.testing.emulator import device_time, machine
from lightning_wandb_xla.testing.emulator.machine import Machine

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


def test_the_callback_alone_makes_any_logger_exact(job):
    assert sorted((note["ordinal"], note["rank"]) for note in job.notes("callback")) == [(i, i) for i in range(8)]
    (version,) = job.folder.glob("csv/*/*")
    with (version / "metrics.csv").open() as file:
        assert [(int(row["step"]), float(row["tag"])) for row in csv.DictReader(file) if row["tag"]] == common.tags(4)
    assert job.note("callback launcher")["weights"] == WEIGHTS


def test_other_jobs_keep_lightnings_behaviour(job):
    """It also fails once Lightning mends either fault, and the patch for it can go."""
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


@pytest.fixture(scope="module")
def setups(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("job"), "tpu_setups.py", "fsdp", "device_time", "spmd", layout="2x2").wait()


def test_fsdp_trains_on_shards(setups):
    assert [(note["weights"], note["shards"]) for note in setups.notes("fsdp")] == [(WEIGHTS, 2)] * 4


def test_spmd_trains_on_every_device_of_the_host(setups):
    note = setups.note("spmd")
    assert (note["weights"], note["devices"], note["process"]) == (WEIGHTS, 4, [0, 1])


def test_a_read_waits_for_the_device_time_of_each_step(setups):
    seconds = [note["seconds"] for kind in ("inference", "training") for note in setups.notes(kind)]
    assert len(seconds) == 8 and min(seconds) >= 2 * 0.2 and setups.note("spmd time")["seconds"] >= 4 * 0.2


def test_once_a_device_trains_only_a_sync_after_a_backward_pass_is_a_step(monkeypatch):
    calls, slept, clock = [], [], device_time.Clock()
    pending = types.SimpleNamespace(
        _xla_get_default_device=lambda: "xla:0",
        _check_device_tensor_need_materialization=lambda device: [device == "xla:0"],
    )
    monkeypatch.setattr(device_time.xla, "is_running", lambda: True)
    monkeypatch.setattr(device_time.xla, "native", lambda: pending)
    monkeypatch.setattr(device_time, "_seconds", 1000)
    monkeypatch.setattr(device_time.host_call, "call", lambda label, *call: calls.append(call[:2]))
    monkeypatch.setattr(device_time, "time", types.SimpleNamespace(monotonic=lambda: 5.0, sleep=slept.append))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    for _ in range(2):
        clock.on_backward()
        for _ in range(2):
            clock.before_sync()
            clock.after_sync()
    for sleep, step in calls:
        sleep(step, [])
    assert slept == [1000, 2000]


def test_torchrun_trains_and_a_failure_at_exit_fails_the_job(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    prefix = [*launcher, "-m", "lightning_wandb_xla", "emulate", "--layout", "2x1"]
    job = Job(tmp_path, "tpu_setups.py", "torchrun", prefix=prefix).wait(1)
    notes = sorted(job.notes("torchrun"), key=lambda note: note["ordinal"])
    assert [(note["ordinal"], note["weights"]) for note in notes] == [(0, WEIGHTS), (1, WEIGHTS)]
    assert "CollectiveError: Abandoned collective: core 0 returned. Core 1 waits" in job.output


@pytest.mark.slow
def test_two_slices_look_as_they_do_on_real_hosts(tmp_path):
    job = Job(
        tmp_path, "--slices", 2, script_named("tpu_setups.py"), "topology", layout="2x1", hosts=2, first_core=1
    ).wait()
    assert sorted((note["slice"], note["host_index"]) for note in job.notes("launcher")) == [("0", 0), ("1", 0)]
    cores = sorted(job.notes("core"), key=lambda note: note["process"])
    # With TPU_SKIP_MDS_QUERY, a worker's host_index() is the number of its process within the slice.
    places = [(note["slice"], note["host_index"], note["local"], note["ordinal"]) for note in cores]
    assert places == [("0", 0, 0, 3), ("0", 1, 1, 0), ("1", 0, 0, 1), ("1", 1, 1, 2)]
    assert [note["counts"] for note in cores] == [[4, 4, 4, 1]] * 4
    memory = cores[0]["memory"]
    assert len(memory) == 3 and 0 < memory["bytes_used"] <= memory["peak_bytes_used"] < memory["bytes_limit"] == 2**34


def test_a_spawned_worker_is_emulated_too(tmp_path):
    job = Job(tmp_path, "tpu_setups.py", "spawned", layout="1x3").wait()
    assert [note["total"] for note in job.notes("spawned")] == [3] * 3


def test_bad_layouts_name_the_cure():
    with pytest.raises(ValueError, match="Unknown layout 'v9'. Use v2-8"):
        emulate("v9")
    with pytest.raises(ValueError, match="There are 4 cores"):
        emulate("2x2", first_core=4)
    with pytest.raises(ValueError, match="timeout is a number of seconds above 0"):
        emulate("2x2", timeout=float("nan"))
    with pytest.raises(ValueError, match="device time is a number of seconds"):
        emulate("2x2", device_time=-1)


def test_under_torchrun_the_layout_must_be_that_of_its_processes(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="Use the layout 4x1"):
        machine.place(Machine.of("v3-8"))
