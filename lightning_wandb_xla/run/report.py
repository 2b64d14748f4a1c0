"""How a run shows that the job has failed."""

from pathlib import Path

from lightning_wandb_xla.upstream import wandb_run

TAG, CLEARED = "failed", "recovered"  # wandb cannot remove a run's last tag
KEY = "failure"


def show(run: wandb_run.Run, failures: list[list[str]]) -> None:
    """Show these on the open run, or clear what was shown. A tag reaches the server at once; a summary takes 15 s."""
    others = tuple(tag for tag in run.tags or () if tag not in (TAG, CLEARED))
    run.tags = (*others, TAG if failures else CLEARED)
    run.summary[KEY] = failures[0][0] if failures else None
    if failures:
        file = Path(run.dir, f"{KEY}.txt")
        file.write_text("\n".join(f"{line}\n{trace}" for line, trace in failures), errors="replace")
        run.save(str(file), base_path=run.dir, policy="now")
    else:
        del run.summary[KEY]
