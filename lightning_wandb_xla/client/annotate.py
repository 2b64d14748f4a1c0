"""How a run shows that the job has failed, stalled or been preempted."""

from pathlib import Path

from lightning_wandb_xla.upstream import wandb_run

TAG, CLEARED = "failed", "recovered"  # wandb cannot remove a run's last tag
KEY = "failure"
STALLED = "stalled"


def show(run: wandb_run.Run, failures: list[list[str]]) -> None:
    """Show these on the open run, or clear what was shown. A tag reaches the server at once; a summary takes 15 s."""
    _tag(run, *((TAG, CLEARED) if failures else (CLEARED, TAG)))
    run.summary[KEY] = failures[0][0] if failures else None
    if failures:
        _save(run, f"{KEY}.txt", "\n".join(f"{line}\n{trace}" for line, trace in failures))
    else:
        del run.summary[KEY]


def shows_failure(run: wandb_run.Run) -> bool:
    """Whether a resumed run shows a failure. New tags replace its old ones, so only the summary may say so."""
    return TAG in (run.tags or ()) or str(run.summary.get(KEY)).startswith(("core ", "the launcher"))


def mark_as_preempted(run: wandb_run.Run) -> None:
    """Mark it, unless it is a sweep's trial: an agent stops those with SIGTERM, and W&B would queue them again."""
    if not run.sweep_id:
        run.mark_preempting()


def show_stall(run: wandb_run.Run, verdict: str, reports: str) -> None:
    _save(run, "stall.txt", reports)
    _tag(run, STALLED)
    run.alert("The job has stalled", verdict[:4000], level="WARN", wait_duration=0)


def show_findings(run: wandb_run.Run, findings: list[str]) -> None:
    _save(run, "health.txt", "\n\n".join(findings) + "\n")


def alert_of_nonfinite(run: wandb_run.Run, text: str) -> None:
    run.alert("A value is not finite", text[:4000], level="WARN", wait_duration=0)


def _tag(run: wandb_run.Run, tag: str, instead_of: str | None = None) -> None:
    """Add a tag, and send only a change: ``Labels`` would miss old tags sent over another process's newer ones."""
    tags = run.tags or ()
    if tag not in tags or instead_of in tags:
        wandb_run.use_settings(run, {"run_tags": (*(other for other in tags if other not in (tag, instead_of)), tag)})
        wandb_run.send_labels(run)


def _save(run: wandb_run.Run, name: str, text: str) -> None:
    (file := Path(run.dir, name)).write_text(text, errors="replace")
    run.save(str(file), base_path=run.dir, policy="now")
