"""Which cores are running or have failed, and how the run shows it."""

import os
import sys
import traceback
from pathlib import Path

from lightning_wandb_xla.run.board import Board
from lightning_wandb_xla.upstream import lightning
from lightning_wandb_xla.upstream import wandb as upstream

TAG, CLEARED = "failed", "recovered"  # wandb cannot remove a run's last tag
KEY = "failure"


def is_failure(error: BaseException | None) -> bool:
    if error is None or lightning.is_early_exit(error):
        return False
    return type(error) is not SystemExit or error.code not in (0, None)


def arrive(board: Board, ordinal: int) -> None:
    if (earlier := board.read(f"failure-{ordinal}")) and earlier[2] != os.getpid():  # in an earlier launch
        board.remove(f"failure-{ordinal}")
    board.post(f"running-{ordinal}", os.getpid())


def depart(board: Board, ordinal: int) -> None:
    board.remove(f"running-{ordinal}")


def post(board: Board, ordinal: int | None, error: BaseException) -> None:
    who = "the launcher" if ordinal is None else f"core {ordinal}"
    line = f"{who}: {type(error).__name__}: {error}"[:500]
    board.post(f"failure-{'launcher' if ordinal is None else ordinal}", [line, _traceback(error), os.getpid()])


def announce(ordinal: int, error: BaseException) -> None:
    """The launcher prints it only when every other core has returned, which on a TPU they never do."""
    sys.stderr.write(f"Core {ordinal} failed:\n{_traceback(error)}")
    sys.stderr.flush()


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def _cores(board: Board, alive: bool) -> list[str]:
    def is_alive(pid: int) -> bool:
        try:
            os.kill(pid, 0)
        except OSError:
            return False
        return True

    return [name for name, pid in board.read_all("running-").items() if is_alive(pid) == alive]


def running(board: Board) -> list[int]:
    return [int(name.removeprefix("running-")) for name in _cores(board, alive=True)]


def found(board: Board) -> list[list[str]]:
    """A line and a traceback for each failure, cores first."""
    killed = [[f"core {name.removeprefix('running-')}: its process died", ""] for name in _cores(board, alive=False)]
    return [*(note[:2] for note in board.read_all("failure-").values()), *killed]


def clear(board: Board) -> None:
    board.remove(*board.read_all("failure-"), *_cores(board, alive=False))


def show(run: upstream.Run, failures: list[list[str]]) -> None:
    """Show these on the open run, or clear what was shown. A tag reaches the server at once; a summary takes 15 s."""
    others = tuple(tag for tag in run.tags or () if tag not in (TAG, CLEARED))
    run.tags = (*others, TAG if failures else CLEARED)
    run.summary[KEY] = failures[0][0] if failures else None
    if failures:
        report = Path(run.dir, f"{KEY}.txt")
        report.write_text("\n".join(f"{line}\n{trace}" for line, trace in failures), errors="replace")
        run.save(str(report), base_path=run.dir, policy="now")
    else:
        del run.summary[KEY]
