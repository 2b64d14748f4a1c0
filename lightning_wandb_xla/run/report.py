"""How a run shows that the job has failed or stalled."""

from pathlib import Path

from lightning_wandb_xla.upstream import wandb_run

TAG, CLEARED = "failed", "recovered"  # wandb cannot remove a run's last tag
KEY = "failure"
STALLED = "stalled"


def show(run: wandb_run.Run, failures: list[list[str]]) -> None:
    """Show these on the open run, or clear what was shown. A tag reaches the server at once; a summary takes 15 s."""
    others = tuple(tag for tag in run.tags or () if tag not in (TAG, CLEARED))
    run.tags = (*others, TAG if failures else CLEARED)
    run.summary[KEY] = failures[0][0] if failures else None
    if failures:
        _save(run, f"{KEY}.txt", "\n".join(f"{line}\n{trace}" for line, trace in failures))
    else:
        del run.summary[KEY]


def show_stall(run: wandb_run.Run, verdict: str, reports: str) -> None:
    _save(run, "stall.txt", reports)
    if STALLED not in (run.tags or ()):
        run.tags = (*(run.tags or ()), STALLED)
    run.alert("The job has stalled", verdict[:4000], level="WARN", wait_duration=0)


def _save(run: wandb_run.Run, name: str, text: str) -> None:
    (file := Path(run.dir, name)).write_text(text, errors="replace")
    run.save(str(file), base_path=run.dir, policy="now")
