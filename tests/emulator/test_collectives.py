"""The emulator's collectives give plain torch's numbers, and fail where a TPU would hang."""

import os
import re
import socket
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import ROOT, Job, free_port, script_named

from lightning_wandb_xla.testing.emulator.collectives import Collective, CollectiveError
from lightning_wandb_xla.testing.emulator.network import ExitNotice, Network, PeerGone

READ = "Read the tensor on every core, or call torch_xla.sync() on every core before the read."
CALL = "Every core must call the same collectives"
#: For each function of ``hangs.py``, what its error says. ``{line}`` is the line that the function's comment marks.
HANGS = {
    "reads_alone": ["Mismatched collective", "Core 2 ran it by reading a tensor at {line}.", READ],
    "reads_once_more": ["Mismatched collective", "Core 1 ran it by reading a tensor at {line}.", READ],
    "reads_what_the_others_drop": ["Mismatched collective", "Core 3 ran it by reading a tensor at {line}.", READ],
    "reads_as_the_others_return": ["Abandoned collective", "Core 0 ran it by reading a tensor at {line}.", READ],
    "fit_with_a_peek": ["Mismatched collective", "Core 1 ran it by reading a tensor at {line}.", READ],
    "fit_with_a_batch_less": ["on_train_epoch_end (model_checkpoint.py", "core 1 is at step 2", "Core 1 ran out of"],
    "keeps_what_the_others_drop": ["core 1 is in all_reduce(sum, float32[1]) from {line}", "Keep the result"],
    "other_shape": ["core 2 is in all_reduce(sum, float32[2]) from {line}", CALL],
    "other_scale": ["from {line}. They differ in scale: 1.0 and 2.0", CALL],
    "one_more": ["Abandoned collective", "Earlier, core 0's all_reduce(sum, float32[1]) from {line} met core 1's"],
    "never_reads": ["returned. Core 0 waits in all_reduce(sum, float32[1]) from {line}", CALL],
    "raises": ["Abandoned collective: core 3 raised ValueError('boom')"],
}
FINE = ["syncs_first", "in_eager_mode", "leaves_one_unused"]


def assert_all_right(job, suite, count):
    assert [(note["checked"], note["wrong"]) for note in job.notes(suite)] == [(count, {})] * 4


@pytest.mark.xla
def test_those_of_xla_model(tmp_path):
    job = Job(tmp_path, "every_collective.py", "lazy", layout="2x2", first_core=1).wait()
    assert_all_right(job, "lazy", 36)


@pytest.mark.xla
def test_those_of_torch_distributed(tmp_path):
    job = Job(tmp_path, "every_collective.py", "distributed", layout="4x1", env={"JOB_PORT": free_port()}).wait()
    assert_all_right(job, "distributed", 14)
    refused = {note["name"]: note["error"] for note in job.notes("refused")}
    assert "ignores the group" in refused["functional group"] and "Use xm.collective_permute" in refused["send"]
    assert "needs tensors on the core's XLA device" in refused["host tensor"]


@pytest.mark.xla
def test_a_build_without_the_unexported_symbols_is_refused_with_the_cure(tmp_path):
    script = tmp_path / "stripped.py"
    script.write_text(
        "from lightning_wandb_xla.testing.emulator import host, host_call\n"
        "host_call._SYMBOLS = (*host_call._SYMBOLS[:2], 'renamed')\n"
        "host.emulate('2x1')\n"
    )
    error = Job(tmp_path, script).wait(1).output.splitlines()[-1]
    assert error.startswith("RuntimeError: The emulator cannot call Python from a graph")
    assert "has no symbol renamed" in error and "pip install" in error


@pytest.fixture(scope="module")
def hangs(tmp_path_factory):
    """The timeout is beyond the harness's patience, so no error here comes from waiting."""
    return Job(
        tmp_path_factory.mktemp("job"), "--timeout", 9999, script_named("hangs.py"), *HANGS, *FINE, layout="2x2"
    ).wait()


@pytest.mark.xla
@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_an_error_that_names_the_core_the_line_and_the_cure(hangs, name):
    lines = (script_named("hangs.py")).read_text().splitlines()
    line = next((f"hangs.py:{i}" for i, text in enumerate(lines, 1) if text.endswith(f"# {name}")), None)
    error = hangs.note(name)["error"]
    assert error.startswith("CollectiveError: ")
    assert [part for part in HANGS[name] if part.format(line=line) not in error] == [], error


@pytest.mark.xla
def test_a_read_that_fails_returns_no_value(hangs):
    assert hangs.notes("went on") == []


@pytest.mark.xla
@pytest.mark.parametrize("name", FINE)
def test_what_a_tpu_allows_passes(hangs, name):
    assert hangs.note(name)["error"] is None


@pytest.mark.xla
def test_the_manual_opens_with_a_hang_and_its_real_error(tmp_path):
    blocks = re.findall(r"code:: \w+\n\n((?:    .*\n)+)", (ROOT / "docs/testing.rst").read_text())
    script, (command, *error) = textwrap.dedent(blocks[0]), textwrap.dedent(blocks[1]).splitlines()
    (tmp_path / "hang.py").write_text(script)
    assert script.count("\n") == 5 and command.endswith("emulate --layout 2x1 hang.py")
    output = Job(tmp_path, tmp_path / "hang.py", layout="2x1").wait(1).output
    assert output.rstrip().endswith("\n".join(error)) and len(error) == 3, output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": [[1, 2]]}, "in none of its groups"),
        ({"groups": [[0, 1], [1, 2]]}, "names a core twice"),
        ({"groups": [[0, 4]]}, "not among the 4"),
        ({"count": 2}, "asked for 2 parts, and its group has 4"),
        ({"split": 0}, "cannot split 6 into 4"),
        ({"concat": 1}, "dimension"),
        ({"op": "avg"}, "no reduction 'avg'"),
        ({"op": "and"}, "needs integers"),
        ({"pairs": ((0, 1), (2, 1))}, "a target once"),
    ],
)
def test_a_call_that_xla_would_refuse(settings, message):
    with pytest.raises(ValueError, match=message):
        Collective.of("some", [torch.ones(6)], 0, 4, **settings)


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return f"test-cores-{os.getpid()}"


@pytest.mark.parametrize("rank", [0, 1])
def test_a_core_that_never_starts(address, tmp_path, rank):
    with pytest.raises(CollectiveError, match="Not all 2 cores had started after 0.01 s"):
        Network(address, rank, 2, 0.01)
    assert list(tmp_path.iterdir()) == []


def test_a_core_refuses_another_users_process(address, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: -1)
    with ThreadPoolExecutor(2) as pool:
        tasks = [pool.submit(Network, address, rank, 2, 60) for rank in range(2)]
    assert [type(task.exception()) for task in tasks] == [PermissionError] * 2


def test_messages_larger_than_a_socket_holds_cross_and_precede_the_exit_notice(address):
    def exchange(rank):
        network = Network(address, rank, 3, 60)
        received = network.exchange([0, 1, 2], bytes([rank]) * (4 << 20))
        network.close(ExitNotice("returned"))
        return received

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(exchange, range(3))) == [[bytes([rank]) * (4 << 20) for rank in range(3)]] * 3


@pytest.mark.parametrize(("dies", "reason"), [(True, "its process has ended"), (False, "had not joined it after")])
def test_a_core_that_dies_or_stays_away(address, dies, reason):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{address}-0-1")
        listener.listen()
        network = Network(address, 1, 2, 9999 if dies else 0.01)
        with listener.accept()[0] as other, pytest.raises(PeerGone) as caught:
            if dies:
                other.close()
            network.exchange([0, 1], "hello")
    assert caught.value.rank == 0 and reason in caught.value.notice.how


@pytest.mark.xla
@pytest.mark.slow
def test_without_the_reuse_of_buffers_a_core_runs_several_steps_ahead(tmp_path):
    job = Job(tmp_path, "hangs.py", "runs_ahead", layout="2x2").wait()
    assert job.note("runs_ahead")["error"] is None


@pytest.mark.xla
def test_a_core_with_a_process_of_its_own_reuses_buffers(tmp_path):
    job = Job(tmp_path, "hangs.py", "reuses_buffers", layout="4x1").wait()
    assert job.note("reuses_buffers")["error"] is None
