"""What the local server stores, and its answers to wandb's requests: runs, files, resume, artifacts and grid sweeps."""

import collections
import itertools
import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from lightning_wandb_xla.testing.reader import Run

Json = dict[str, Any]
_ENTITY = "tester"
_HISTORY, _SUMMARY, _CONSOLE = "wandb-history.jsonl", "wandb-summary.json", "output.log"
#: The fields of a ``Run``, and the server's names for them.
_LABELS = {
    "name": "displayName",
    "project": "project",
    "entity": "entity",
    "group": "groupName",
    "job_type": "jobType",
    "notes": "notes",
    "sweep": "sweep",
    "tags": "tags",
}
_DEFAULTS: Json = dict.fromkeys(_LABELS.values()) | {"entity": _ENTITY, "project": "uncategorized", "config": "{}"}
_VIEWER: Json = {
    **dict.fromkeys(("id", "entity", "username", "name"), _ENTITY),
    "teams": {"edges": []},
    "apiKeys": {"edges": []},
    "email": None,
    "admin": False,
    "deletedAt": None,
    "flags": "{}",
}
_FIXED_ANSWERS: dict[str, Json] = {
    **dict.fromkeys(("Viewer", "GetViewer", "GetDefaultEntity"), {"viewer": _VIEWER}),
    "ServerFeaturesQuery": {"serverInfo": {"features": []}},
    "ArtifactType": {"project": None},
    "CreateAgent": {"createAgent": {"agent": {"id": "agent"}}},
}


@dataclass
class _Stored:
    fields: Json
    streams: dict[str, dict[int, str]] = field(default_factory=lambda: collections.defaultdict(dict))
    exit_code: int | None = None
    preempted: bool = False

    def take(self, request: Json) -> None:
        """Store what one request to the run's file stream has brought."""
        for name, chunk in request.get("files", {}).items():
            self.streams[name].update(enumerate(chunk["content"], chunk["offset"]))
        if request.get("complete"):
            self.exit_code = request.get("exitcode", 0)
        self.preempted |= bool(request.get("preempting"))

    def lines(self, name: str) -> list[str]:
        return [line for _, line in sorted(self.streams[name].items())]

    @property
    def summary(self) -> str:
        return ["{}", *self.lines(_SUMMARY)][-1]


class Backend:
    """A GraphQL operation is answered by the method of its name, or else from ``_FIXED_ANSWERS``."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._runs: dict[str, _Stored] = {}
        self._artifacts: dict[str, Json] = {}
        self._uploads: dict[str, Json] = collections.defaultdict(dict)  # by run or artifact, then by name
        self._trials: list[Json] = []

    def handle(self, path: str, body: bytes) -> Json:
        if path.startswith("/upload/"):
            _, _, owner, name = path.split("/", 3)
            self._uploads[owner][name] = body if name == "wandb_manifest.json" else None
            return {}
        request = json.loads(body)
        if path.endswith("/file_stream"):
            self._runs[path.split("/")[-2]].take(request)
            return {}
        named = re.search(r"(?:query|mutation)\s+([A-Z]\w+)", request["query"])
        name = named[1] if named else "Viewer"
        operation = getattr(self, name, lambda variables: _FIXED_ANSWERS.get(name, {}))
        variables = request.get("variables") or {}
        return {"data": operation(variables.get("input", variables))}

    def runs(self) -> list[Run]:
        return [self._view(name, stored) for name, stored in self._runs.items()]

    def _view(self, name: str, stored: _Stored) -> Run:
        config = json.loads(stored.fields["config"])
        return Run(
            id=name,
            config={key: item["value"] for key, item in config.items() if key != "_wandb"},
            history=[json.loads(line) for line in stored.lines(_HISTORY)],
            summary=json.loads(stored.summary),
            console=[re.sub(r"^(ERROR )?\d{4}-\S+ ", "", line.rstrip("\n")) for line in stored.lines(_CONSOLE)],
            files=list(self._uploads[name]),
            artifacts=[one["view"] for one in self._artifacts.values() if one["runName"] == name and "view" in one],
            exit_code=stored.exit_code,
            preempted=stored.preempted,
            **{ours: stored.fields[theirs] for ours, theirs in _LABELS.items() if stored.fields[theirs]},
        )

    def _slot(self, owner: str, name: str) -> Json:
        return {"name": name, "uploadUrl": f"{self._url}/upload/{owner}/{name}"}

    # Runs

    def _bucket(self, name: str) -> Json:
        run = self._runs[name]
        entity = {"id": "entity", "name": run.fields["entity"]}
        return run.fields | {
            "id": name,
            "name": name,
            "sweepName": run.fields["sweep"],
            "group": run.fields["groupName"],
            "project": {"id": "project", "name": run.fields["project"], "entity": entity},
            "historyLineCount": len(run.streams[_HISTORY]),
        }

    def UpsertBucket(self, variables: Json) -> Json:
        name = variables.get("name") or variables["id"]
        new = name not in self._runs
        run = self._runs.setdefault(name, _Stored(_DEFAULTS | {"displayName": f"run-{len(self._runs) + 1}"}))
        run.fields.update({key: value for key, value in variables.items() if value not in (None, "")})
        return {"upsertBucket": {"inserted": new, "bucket": self._bucket(name)}}

    def RunLabels(self, variables: Json) -> Json:
        return {"project": {"run": self._bucket(variables["name"])}}

    def RunResumeStatus(self, variables: Json) -> Json:
        run = self._runs.get(variables["name"])
        if run is None:
            return {"model": {"bucket": None}}
        run.exit_code, run.preempted = None, False
        bucket = self._bucket(variables["name"]) | {
            "historyTail": json.dumps(run.lines(_HISTORY)[-1:]),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "summaryMetrics": run.summary,
            "logLineCount": len(run.streams[_CONSOLE]),
            "wandbConfig": '{"t": 1}',
        }
        return {"model": {"bucket": bucket}}

    def RewindRun(self, variables: Json) -> Json:
        run, metric = self._runs[variables["runName"]], variables["metricName"]
        kept = [line for line in run.lines(_HISTORY) if json.loads(line)[metric] <= variables["metricValue"]]
        run.streams[_HISTORY], run.exit_code = dict(enumerate(kept)), None
        return {"rewindRun": {"rewoundRun": self._bucket(variables["runName"])}}

    def CreateRunFiles(self, variables: Json) -> Json:
        files = [self._slot(variables["run"], name) for name in variables["files"]]
        return {"createRunFiles": {"files": files}}

    # Artifacts

    def CreateArtifact(self, variables: Json) -> Json:
        id = f"artifact-{len(self._artifacts)}"
        self._artifacts[id] = variables
        return {"createArtifact": {"artifact": {"id": id, "state": "PENDING", "artifactSequence": {}}}}

    def CreateArtifactManifest(self, variables: Json) -> Json:
        id = variables["artifactID"]
        return {
            "createArtifactManifest": {"artifactManifest": {"id": id, "file": self._slot(id, "wandb_manifest.json")}}
        }

    def CreateArtifactFiles(self, variables: Json) -> Json:
        edges = [
            {"node": {**self._slot(file["artifactID"], file["name"]), "artifact": {"id": file["artifactID"]}}}
            for file in variables["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def CommitArtifact(self, variables: Json) -> Json:
        id = variables["artifactID"]
        artifact, contents = self._artifacts[id], json.loads(self._uploads[id]["wandb_manifest.json"])["contents"]
        artifact["view"] = {
            "name": artifact["artifactCollectionName"],
            "type": artifact["artifactTypeName"],
            "aliases": [alias["alias"] for alias in artifact["aliases"] or ()],
            "metadata": json.loads(artifact.get("metadata") or "{}"),
            "files": {name: entry.get("ref") for name, entry in contents.items()},
        }
        return {"commitArtifact": {"artifact": {"id": id}}}

    # Sweeps

    def UpsertSweep(self, variables: Json) -> Json:
        grid = yaml.safe_load(variables["config"])["parameters"]
        for values in itertools.product(*(choice["values"] for choice in grid.values())):
            self._trials.append({name: {"value": value} for name, value in zip(grid, values, strict=True)})
        project = {"id": "project", "name": variables.get("projectName"), "entity": {"id": "entity", "name": _ENTITY}}
        return {"upsertSweep": {"sweep": {"name": "sweep", "project": project}, "configValidationWarnings": []}}

    def Heartbeat(self, variables: Json) -> Json:
        commands: list[Json] = [{"type": "exit"}]
        if json.loads(variables.get("runState") or "{}"):  # a trial is still running
            commands = []
        elif self._trials:
            commands = [{"type": "run", "run_id": f"trial{len(self._trials)}", "args": self._trials.pop(0)}]
        return {"agentHeartbeat": {"commands": json.dumps(commands)}}
