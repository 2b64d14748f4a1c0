"""Tells the other cores which run the writer has opened.

On one host the board carries it. Across hosts it takes the process group's store or, on XLA, one collective as a stage
begins. Nothing here runs inside the training loop.
"""

import dataclasses
import itertools
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run.board import Board
from lightning_wandb_xla.run.handle import Handle
from lightning_wandb_xla.upstream import torch, xla

if TYPE_CHECKING:
    from lightning_wandb_xla.run.session import Session

#: Longer than ``wandb.init`` may take.
DEADLINE = 100.0
#: For a core that merely asks for the run's id; the writer may have no logger at all.
ASK_DEADLINE = 20.0

_exchanges = itertools.count()


def publish(session: "Session") -> None:
    if (handle := session.refresh()) is None:
        return
    session.board.post("run", dataclasses.asdict(handle))
    if session.origin is not None and torch.in_process_group():
        torch.store_set(f"logger-{session.origin.number}", json.dumps(dataclasses.asdict(handle)))


def expect(session: "Session") -> None:
    """On a rank that may have joined its process group since the session began: wait for the writer when asked."""
    if session.awaited is None and can_await(session.core()):
        session.awaited = True


def can_await(core: Core | None) -> bool:
    """Whether what the writer publishes will reach this core."""
    if core is None or core.ordinal == 0 or core.world in (1, None):
        return False
    return not cores.on_several_hosts(core) if cores.thread_core() else torch.in_process_group()


def look_up(session: "Session", wait: bool) -> Handle | None:
    def look() -> Any:
        facts = session.board.read("run") or session.board.read("told")
        if facts is None and session.awaited and session.origin is not None and torch.in_process_group():
            return json.loads(torch.store_get(f"logger-{session.origin.number}") or "null")
        return facts

    facts = _poll(look, ASK_DEADLINE if wait else 0)
    return facts and Handle(**facts)


def _poll(look: Callable[[], Any], seconds: float) -> Any:
    deadline = time.monotonic() + seconds
    while (found := look()) is None and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


def exchange(session: "Session", core: Core, across_hosts: bool) -> int | None:
    """Every core calls this as a stage begins, once the writer has the run. Returns the writer's host, if known."""
    threaded = cores.thread_core() is not None
    if threaded and session.known_from_birth and not cores.on_several_hosts(core):
        return core.host
    message = ""
    if core.ordinal == 0 and (handle := session.refresh()) and (across_hosts or not threaded):
        message = json.dumps([dataclasses.asdict(handle), session.board.key, core.host])
    if threaded:
        message = xla.gather_text(message)[0]  # even when empty: it makes this host's board ready to read
    elif torch.in_process_group():
        name = f"stage-{next(_exchanges)}"
        if core.ordinal == 0:
            torch.store_set(name, message)
        else:
            message = _poll(lambda: torch.store_get(name), DEADLINE)
    if not message:
        return None
    facts, key, host = json.loads(message)
    if core.ordinal != 0 and session.link is None:
        session.handle = Handle(**facts)
        if session.origin is not None:
            _move_to_host_board(session, key if host == core.host else f"{key}-host{core.host}", core, host)
        if host != core.host:
            session.board.post("told", facts)
    return host


def _move_to_host_board(session: "Session", key: str, core: Core, writers_host: int) -> None:
    """Ranks that were started from outside, by torchrun or SLURM, each have a board of their own until now."""
    if session.board.key != key:
        session.leave(None)
        session.board, session.owned = Board(key).create(), False
        if core.local == 0 and core.host != writers_host:
            session.own()
        session.writer()
