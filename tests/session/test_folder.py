import errno
import os
import shutil
from pathlib import Path

import pytest

from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.util import process
from lightning_wandb_xla.util.log import LoggingWarning


@pytest.fixture
def mine(tmp_path):
    mine = SharedFolder(str(tmp_path / "root" / f"{process.unique_name(os.getpid())}-0"))
    mine.create()
    return mine


def test_another_process_reads_and_removes_a_file(mine):
    other = SharedFolder(str(mine.path))
    assert mine.write("row-2", {"a": 2}) and mine.write("row-1", {"a": 1})
    assert list(other.read_all("row-").values()) == [{"a": 1}, {"a": 2}]
    other.remove("row-1")
    assert other.read_all("row-") == {"row-2": {"a": 2}}


def test_a_process_keeps_its_own_files_and_can_write_again_when_the_folder_is_emptied(mine):
    mine.write("run", "info")
    shutil.rmtree(mine.path.parent)
    assert mine.read("run") == "info" and mine.write("status", 1) and SharedFolder(str(mine.path)).read("status") == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EMFILE])
def test_a_file_that_cannot_be_written_warns_once_and_hides_no_newer_value(mine, monkeypatch, code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    mine.write("failure-0", "old")
    with monkeypatch.context() as broken, pytest.warns(LoggingWarning, match=os.strerror(code)) as caught:
        broken.setattr(Path, "write_text", fail)
        assert not mine.write("failure-0", 1) and not mine.write("failure-1", 2)
        assert mine.read_all("failure-") == {"failure-0": 1, "failure-1": 2}
    assert len(caught) == 1


def test_no_folder_is_made_again_for_a_main_process_that_has_gone(tmp_path):
    gone = SharedFolder(str(tmp_path / f"{os.getpid()}.1-0"))  # our id, but another start time
    gone.create()
    gone.path.rmdir()
    assert not gone.write("run") and list(tmp_path.iterdir()) == []


def test_processes_of_two_containers_have_different_names_though_their_ids_and_start_times_are_the_same(monkeypatch):
    names, stat = set(), os.stat
    for namespace in ("/proc/self/ns/pid", "/proc/self/ns/uts"):  # the second stands for another container's
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", lambda path, namespace=namespace: stat(namespace))
            process._container.cache_clear()
            names.add(process.unique_name(os.getpid()))
    process._container.cache_clear()
    assert len(names) == 2


def test_a_key_is_never_written(mine, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "5ec2e7" * 7)
    mine.write("status", {"error": f"bad key {key}"})
    assert mine.read("status") == {"error": "bad key <hidden>"}


def test_a_folder_that_another_user_made_first_is_not_believed(tmp_path, monkeypatch):
    (theirs := tmp_path / "lightning-wandb-xla-1" / "key").mkdir(parents=True)
    (theirs / "run").write_text('"planted"')
    monkeypatch.setattr(os, "getuid", lambda: theirs.stat().st_uid + 1)
    with pytest.warns(LoggingWarning, match="belongs to another user"):
        mine = SharedFolder(str(theirs))
    assert mine.read("run") is None and not mine.write("failure-0") and os.listdir(theirs) == ["run"]
