import errno
import os
import shutil
from pathlib import Path

import pytest

from lightning_wandb_xla.job import folder
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.notices import LoggingWarning


@pytest.fixture
def mine(tmp_path):
    mine = SharedFolder(str(tmp_path / "root" / f"{folder.process_name(os.getpid())}-0"))
    mine.create()
    return mine


def test_another_process_reads_and_removes_a_note(mine):
    other = SharedFolder(str(mine.path))
    assert mine.post("row-2", {"a": 2}) and mine.post("row-1", {"a": 1})
    assert list(other.read_all("row-").values()) == [{"a": 1}, {"a": 2}]
    other.remove("row-1")
    assert (mine.has("row-1"), mine.read("row-1"), mine.has("row-2")) == (False, None, True)


def test_notes_are_put_back_when_the_folder_is_emptied(mine):
    mine.post("run", "handle")
    shutil.rmtree(mine.path.parent)
    assert mine.read("run") == SharedFolder(str(mine.path)).read("run") == "handle"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EMFILE])
def test_a_note_that_cannot_be_written_warns_once_and_is_written_later(mine, monkeypatch, code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as broken, pytest.warns(LoggingWarning, match=os.strerror(code)) as caught:
        broken.setattr(Path, "write_text", fail)
        assert not mine.post("failure-0", 1) and not mine.post("failure-1", 2)
        assert mine.read_all("failure-") == {"failure-0": 1, "failure-1": 2} and not mine.is_readable("failure-0")
    assert len(caught) == 1 and mine.is_readable("failure-0")


def test_no_folder_is_made_for_a_launcher_that_has_gone(tmp_path):
    gone = SharedFolder(str(tmp_path / f"{os.getpid()}.1-0"))  # our id, but another start time
    gone.create()
    assert not gone.post("run") and list(tmp_path.iterdir()) == []


def test_a_folder_that_another_user_made_first_is_not_believed(tmp_path, monkeypatch):
    (theirs := tmp_path / "lightning-wandb-xla-1" / "key").mkdir(parents=True)
    (theirs / "run").write_text('"planted"')
    monkeypatch.setattr(os, "getuid", lambda: theirs.stat().st_uid + 1)
    with pytest.warns(LoggingWarning, match="belongs to another user"):
        mine = SharedFolder(str(theirs))
    assert mine.read("run") is None and not mine.post("failure-0") and os.listdir(theirs) == ["run"]
