"""Which pauses are stalls. The clock is the test's."""

import pytest

from lightning_wandb_xla.stalls.heartbeat import Heartbeat
from lightning_wandb_xla.stalls.pauses import Pauses
from lightning_wandb_xla.stalls.verdict import RankLocation
from lightning_wandb_xla.util.frames import Frame

TIMEOUT = 10


class Host:
    """Two cores that pause at one line of ``train.py``."""

    def __init__(self):
        self.now, self.line, self.file = 100, 1, "/me/train.py"
        self.pauses = Pauses(TIMEOUT, self.ask)

    def ask(self, beats):
        return [RankLocation(beat.rank, 0, 0, (Frame(self.file, self.line, "main"),)) for beat in beats]

    def pause(self, seconds, line=1, compiles_for=0, others_moved_at=None):
        """Return after how many seconds each report came."""
        start, self.line, reports = self.now, line, []
        for self.now in range(start, start + seconds + 1):
            compiled_at = min(self.now, start + compiles_for) if compiles_for else 0
            beats = [
                Heartbeat(0, 0, 0, 2, start, compiled_at=compiled_at),
                Heartbeat(1, 0, 0, 2, others_moved_at or start),
            ]
            if self.pauses.look(self.now, beats):
                reports.append(self.now - start)
        return reports


@pytest.fixture
def host():
    return Host()


def test_a_stall_is_reported_once_and_lasts_until_every_core_has_moved(host):
    assert host.pause(TIMEOUT) == [] and host.pause(50) == [11]
    assert host.pause(5, others_moved_at=110) == []


def test_harmless_pauses_send_one_report_and_leave_a_hang_its_own(host):
    assert [host.pause(15) for _ in range(8)] == [[11]] + [[]] * 7
    assert host.pause(15, line=2) == [11] and host.pause(99) == [31]


def test_the_time_of_a_compile_does_not_count(host):
    assert host.pause(30, compiles_for=25) == [] and host.pause(60, compiles_for=25) == [36]


def test_a_compile_of_torchs_is_mentioned_once_and_is_no_stall(host, capsys):
    host.file = "/lib/site-packages/torch/_inductor/codecache.py"
    assert host.pause(99) == []
    (said,) = capsys.readouterr().err.splitlines()
    assert said.startswith("lightning_wandb_xla: cores 0, 1 are compiling")


def test_the_time_of_a_suspension_does_not_count(host):
    host.pauses.excuse(host.now + 20)
    assert host.pause(40) == [31]
