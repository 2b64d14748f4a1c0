"""What we put on a run beside its rows: tags, files, alerts and checkpoints.

wandb sends a run's name, tags, notes and group together whenever one of them changes. A process with old ones would so
undo what another process has set, or the user has edited on the run's page. Whoever sends them therefore also notes
them in the shared folder, and ``add_tag`` begins with those and the page's.
"""

import os
from pathlib import Path
from typing import Any

import wandb

from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.job.discovery import RunDiscovery
from lightning_wandb_xla.job.outcome import Cause
from lightning_wandb_xla.util import redact
from lightning_wandb_xla.util.log import log
from lightning_wandb_xla.util.timeouts import timeouts

#: wandb cannot remove a run's last tag, so the second takes the place of the first.
_FAILED, _RECOVERED = "failed", "recovered"
_QUERY = """query RunLabels($entity: String!, $project: String!, $name: String!) {
    project(name: $project, entityName: $entity) { run(name: $name) { displayName tags notes group } }
}"""
#: The setting behind each of the page's fields.
_SETTINGS = {"displayName": "run_name", "tags": "run_tags", "notes": "run_notes", "group": "run_group"}
#: How many versions of the labels are kept. The page may not show the newest ones yet.
_VERSIONS = 20


def note_labels(run: Run, discovery: RunDiscovery) -> list[dict[str, Any]]:
    """Tell the job's other processes of the labels that this one has sent. Return the versions, the newest last."""
    labels = {name: getattr(run._settings, name) for name in _SETTINGS.values()}
    labels["run_tags"] = list(labels["run_tags"] or ())
    versions = [*(discovery.read("labels") or ()), labels][-_VERSIONS:]
    discovery.write("labels", versions)
    return versions


def use_labels(run: Run, labels: dict[str, Any]) -> None:
    """Take what another process has set, and send nothing."""
    run._settings.update_from_dict({**labels, "run_tags": tuple(labels["run_tags"])})


def add_tag(run: Run, discovery: RunDiscovery, tag: str, instead_of: str | None = None) -> None:
    """Add a tag, and keep the labels that other processes have set and the user has edited."""
    page = _read_page(run)
    versions = discovery.read("labels") or note_labels(run, discovery)
    labels = dict(versions[-1])
    for name, value in page.items():
        if all(value != version[name] for version in versions):  # else it is ours, and perhaps out of date
            labels[name] = value
    tags = [other for other in labels["run_tags"] if other != instead_of]
    _send_labels(run, discovery, {**labels, "run_tags": dict.fromkeys([*tags, tag])})


def set_group(run: Run, discovery: RunDiscovery, group: str) -> None:
    _send_labels(run, discovery, {"run_group": group, "run_tags": run.tags or ()})


def _send_labels(run: Any, discovery: RunDiscovery, labels: dict[str, object]) -> None:
    use_labels(run, labels)
    note_labels(run, discovery)
    message = run._interface._make_run(run)
    message.ClearField("config")  # which may be out of date in this process
    run._interface._publish_run(message)


def _read_page(run: Run) -> dict[str, object]:
    """Return the labels that the server has, or none. It goes through the run's own service, proxy and credentials."""
    if run._settings.mode != "online":
        return {}
    try:
        from wandb.apis.public.service_api import ServiceApi

        names = {"entity": run.entity, "project": run.project, "name": run.id}
        answer: Any = ServiceApi(run._settings).execute_graphql(_QUERY, names, timeouts.read_page)
        page = answer["project"]["run"]
        return {setting: page[field] for field, setting in _SETTINGS.items() if page[field] is not None}
    except Exception:  # the tag matters more
        log.debug("Could not read the run's labels from the server", exc_info=True)
        return {}


def show_failures(run: Run, discovery: RunDiscovery, failures: list[Cause]) -> None:
    """Show these, or clear what was shown. A tag reaches the server at once, and a summary takes 15 s."""
    if failures:
        add_tag(run, discovery, _FAILED, instead_of=_RECOVERED)
        run.summary["failure"] = failures[0].line
        save_file(run, "failure.txt", "\n".join(f"{cause.line}\n{cause.trace}" for cause in failures))
    else:
        add_tag(run, discovery, _RECOVERED, instead_of=_FAILED)
        run.summary["failure"] = None
        del run.summary["failure"]


def clear_earlier_failure(run: Run, discovery: RunDiscovery) -> None:
    """Clear the failure of a run that has been resumed. New tags replace its old ones, so only the summary may tell."""
    if _FAILED in (run.tags or ()) or str(run.summary.get("failure")).startswith(("core ", "the launcher")):
        show_failures(run, discovery, [])


def mark_as_preempted(run: Run) -> None:
    """Mark it, unless it is a sweep's trial: an agent stops those with SIGTERM, and W&B would queue them again."""
    if not run.sweep_id:
        run.mark_preempting()


def save_file(run: Run, name: str, text: str) -> None:
    file = Path(run.dir, name)
    file.parent.mkdir(exist_ok=True)
    file.write_text(redact.hide(text), encoding="utf-8", errors="replace")
    run.save(str(file), base_path=run.dir, policy="now")


def alert(run: Run, title: str, text: str) -> None:
    # wandb drops an alert that follows another of the same title too soon, and takes a wait of 0 for a minute.
    run.alert(title, redact.hide(text)[:4000], level="WARN", wait_duration=0.001)


def log_checkpoint(run: Run, checkpoint: dict[str, Any]) -> None:
    """Upload a file or a folder as an artifact, or for a remote path, a reference to it."""
    artifact = wandb.Artifact(name=checkpoint["name"], type="model", metadata=checkpoint["metadata"])
    path = checkpoint["path"].removeprefix("file://")
    if "://" in path:
        artifact.add_reference(path, name="model.ckpt", checksum=False)
    else:
        add = artifact.add_dir if os.path.isdir(path) else artifact.add_file
        add(path, name="model.ckpt", policy=checkpoint["policy"])
    run.log_artifact(artifact, aliases=checkpoint["aliases"])


def log_graph(run: Run, key: str, nodes: list[dict[str, Any]]) -> None:
    """Put a model's layers into the summary."""
    graph = wandb.Graph("torch")
    for node in nodes:
        graph.add_node(**node)
    run.summary[key] = graph
