"""Decides which pauses of a host's ranks are stalls.

A compile or a suspended process is none. A pause at a line where the job has recovered before is one only once it has
lasted twice as long, so that a slow checkpoint does not send an alert in each epoch, and a hang in it still does.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

from lightning_wandb_xla.stalls import verdict
from lightning_wandb_xla.stalls.heartbeat import Heartbeat
from lightning_wandb_xla.stalls.verdict import RankLocation
from lightning_wandb_xla.util.log import say


class _Pause(NamedTuple):
    began_at: float
    seen_at: float
    lines: frozenset[str]


class Pauses:
    """``locate`` gives the ranks' stacks. A long compile is mentioned on the console."""

    _excused_at = _said_compiling_at = 0.0
    _pause: _Pause | None = None
    _reported: _Pause | None = None

    def __init__(self, timeout: float, locate: Callable[[list[Heartbeat]], list[RankLocation]]) -> None:
        self._timeout, self._locate = timeout, locate
        self._longest_harmless: dict[frozenset[str], float] = collections.defaultdict(float)

    def excuse(self, now: float) -> None:
        """Count from now on, since the job has been suspended."""
        self._excused_at = now

    def look(self, now: float, beats: list[Heartbeat]) -> tuple[float, list[RankLocation]] | None:
        """Return the seconds without progress and where each rank is, if there is a stall to report now."""
        moved_at, ranks, pause = min(beat.moved_at for beat in beats), None, self._pause
        if pause and moved_at > pause.seen_at:  # a pause lasts until every rank has moved
            self._longest_harmless[pause.lines] = max(moved_at - pause.began_at, self._longest_harmless[pause.lines])
            pause = self._pause = None
        began_at = max(moved_at, self._excused_at)
        if now - began_at <= self._timeout:
            return None
        if not pause:
            ranks = self._locate(beats)
            if self._is_compile(now, moved_at, beats, ranks):
                return None
            charged, _ = verdict.blame(ranks, beats[0].world_size)
            pause = self._pause = _Pause(began_at, now, frozenset(rank.place for rank in charged))
        if pause is self._reported or now - began_at <= 2 * self._longest_harmless[pause.lines]:
            return None
        self._reported = pause
        return now - began_at, ranks or self._locate(beats)

    def _is_compile(self, now: float, moved_at: float, beats: list[Heartbeat], ranks: list[RankLocation]) -> bool:
        """Whether a compile has taken some of the time. The count then starts at its end."""
        sentence = verdict.compiling(ranks)
        if sentence:
            self.excuse(now)
            if self._said_compiling_at < moved_at:
                self._said_compiling_at = now
                say(sentence)
        self._excused_at = max(self._excused_at, *(beat.compiled_at for beat in beats))
        return now - self._excused_at <= self._timeout
