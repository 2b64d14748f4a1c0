"""Decides which pauses of a host's ranks are stalls.

A compile or a suspended process is none. A pause at a line where the job has recovered before is one only once it has
lasted twice as long, so that a slow checkpoint does not send an alert in each epoch, and a hang in it still does.
"""

import dataclasses
from collections.abc import Callable

from lightning_wandb_xla.stalls import verdict
from lightning_wandb_xla.stalls.heartbeat import Heartbeat
from lightning_wandb_xla.stalls.verdict import RankLocation


@dataclasses.dataclass
class _Pause:
    began_at: float
    seen_at: float
    lines: frozenset[str]
    is_reported: bool = False


class Pauses:
    """``locate`` gives the ranks' stacks, and ``say`` gets a sentence on each long compile."""

    def __init__(
        self, timeout: float, locate: Callable[[list[Heartbeat]], list[RankLocation]], say: Callable[[str], None]
    ) -> None:
        self._timeout, self._locate, self._say = timeout, locate, say
        self._excused_at = self._said_compiling_at = 0.0
        self._pause: _Pause | None = None
        self._longest_harmless: dict[frozenset[str], float] = {}

    def excuse(self, now: float) -> None:
        """Count from now on, since the job has been suspended."""
        self._excused_at = now

    def look(self, now: float, beats: list[Heartbeat]) -> tuple[float, list[RankLocation]] | None:
        """Return the seconds without progress and where each rank is, if there is a stall to report now."""
        moved_at, ranks = min(beat.moved_at for beat in beats), None
        if self._pause is not None and moved_at > self._pause.seen_at:  # a pause lasts until every rank has moved
            self._longest_harmless[self._pause.lines] = max(
                moved_at - self._pause.began_at, self._longest_harmless.get(self._pause.lines, 0)
            )
            self._pause = None
        began_at = max(moved_at, self._excused_at)
        if now - began_at <= self._timeout:
            return None
        if self._pause is None:
            ranks = self._locate(beats)
            if self._is_compile(now, moved_at, beats, ranks):
                return None
            charged, _ = verdict.blame(ranks, beats[0].world_size)
            self._pause = _Pause(began_at, now, frozenset(rank.place for rank in charged))
        if self._pause.is_reported or now - began_at <= 2 * self._longest_harmless.get(self._pause.lines, 0):
            return None
        self._pause.is_reported = True
        return now - began_at, ranks or self._locate(beats)

    def _is_compile(self, now: float, moved_at: float, beats: list[Heartbeat], ranks: list[RankLocation]) -> bool:
        """Whether a compile has taken some of the time. The count then starts at its end."""
        sentence = verdict.compiling(ranks)
        if sentence:
            self.excuse(now)
            if self._said_compiling_at < moved_at:
                self._said_compiling_at = now
                self._say(sentence)
        self._excused_at = max(self._excused_at, *(beat.compiled_at for beat in beats))
        return now - self._excused_at <= self._timeout
