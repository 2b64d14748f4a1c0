"""``download_artifact`` and ``use_artifact`` on other ranks, with wandb's real client."""

import base64
import hashlib
import threading

import common
import pytest
from harness import Job, xla

from lightning_wandb_xla.testing.backend import Backend

CONTENT = "{}"  # the local server answers in JSON


class WithArtifact(Backend):
    """It holds one artifact of one file."""

    def __init__(self, url):
        super().__init__(url)
        self.uses, self.may_answer = [], threading.Event()
        self.may_answer.set()

    def handle(self, path, body):
        if not path.startswith("/download/"):
            return super().handle(path, body)
        entry = {"digest": base64.b64encode(hashlib.md5(CONTENT.encode()).digest()).decode(), "size": len(CONTENT)}
        policy = {"storagePolicy": "wandb-storage-policy-v1", "storagePolicyConfig": {}}
        return {"version": 1, "contents": {"a.txt": entry}, **policy} if path.endswith("manifest") else {}

    def ArtifactMembershipByName(self, variables):
        self.may_answer.wait(120)
        project = {"id": "p", "internalId": "p", "name": variables["project"], "entity": {"name": variables["entity"]}}
        collection = {"__typename": "ArtifactSequence", "name": "data", "project": project}
        both = {"id": "data", "versionIndex": 3, "createdAt": "2026-01-01T00:00:00", "aliases": []}
        artifact = dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt"))
        artifact |= {"artifactSequence": collection, "artifactType": {"name": "dataset"}, "state": "COMMITTED"}
        artifact |= {"ttlDurationSeconds": 0, "ttlIsInherited": False, "tags": [], "size": 2, "fileCount": 1}
        artifact |= {"__typename": "Artifact", "digest": "digest", **both}
        membership = {"__typename": "ArtifactCollectionMembership", "artifactCollection": collection, **both}
        return {"project": {"artifactCollectionMembership": {**membership, "artifact": artifact}}}

    def FetchArtifactManifest(self, variables):
        return {"artifact": {"currentManifest": {"file": {"directUrl": f"{self._url}/download/manifest"}}}}

    def GetArtifactMembershipFileUrls(self, variables):
        node = {"__typename": "File", "name": "a.txt", "directUrl": f"{self._url}/download/a.txt"}
        files = {"pageInfo": {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}}
        membership = {"files": {**files, "edges": [{"node": node}]}}
        return {"project": {"artifactCollection": {"__typename": "ArtifactSequence", "artifactMembership": membership}}}

    def UseArtifact(self, variables):
        self.uses.append(variables["runName"])
        return {"useArtifact": {"artifact": {"id": "data"}}}

    def ServerFeaturesQuery(self, variables):
        names = ("PROJECT_ARTIFACT_COLLECTION_MEMBERSHIP", "ARTIFACT_COLLECTION_MEMBERSHIP_FILES")
        return {"serverInfo": {"features": [{"name": name, "isEnabled": True} for name in names]}}


@pytest.fixture
def backend(server):
    server._backend = WithArtifact(server.url)
    return server._backend


def got(job):
    return sorted((note["rank"], note["text"], note["version"]) for note in job.notes("got"))


@pytest.mark.parametrize(
    ("setup", "layout"), [("ddp_fork", None), xla("tpu", "1x2"), pytest.param("ddp", None, marks=pytest.mark.slow)]
)
def test_every_rank_gets_the_result_and_only_the_writer_records_the_use(tmp_path, server, backend, setup, layout):
    job = Job(tmp_path, "needs_artifact.py", setup, "all", layout=layout, env=server.env).wait()
    (run,) = server.runs
    assert got(job) == [(0, CONTENT, "v3"), (1, CONTENT, "v3")] and job.warnings == []
    assert backend.uses == [run.id] * 2 and run.series("tag") == common.tags(4)


def test_a_rank_that_asks_alone_waits_for_no_one(tmp_path, server, backend):
    job = Job(tmp_path, "needs_artifact.py", "ddp_fork", "one", env=server.env).wait()
    assert (got(job), backend.uses) == ([(1, CONTENT, "v3")], [])


@pytest.mark.slow
def test_a_rank_waits_once_for_a_server_that_does_not_answer_and_then_trains(tmp_path, server, backend):
    backend.may_answer.clear()
    job = Job(tmp_path, "needs_artifact.py", "ddp_fork", "one", 2, env=server.env)
    job.await_note("got")
    backend.may_answer.set()
    (warning,) = job.wait().warnings
    assert (got(job), len(job.notes("_fetch"))) == ([(1, None, None)], 1) and "did not answer it within 2 s" in warning
    assert [(run.series("tag"), run.exit_code) for run in server.runs] == [(common.tags(4), 0)]


@pytest.mark.xla
@pytest.mark.slow
def test_another_host_looks_it_up_and_is_told_how_to_download_it(tmp_path, server, backend):
    job = Job(tmp_path, "needs_artifact.py", "tpu", "one", layout="1x2", hosts=2, first_core=1, env=server.env).wait()
    (warning,) = job.warnings
    assert got(job) == [(1, None, "v3")] and "hosts may share a disk" in warning and "prepare_data" in warning


def test_offline_it_warns_once(tmp_path):
    job = Job(tmp_path, "needs_artifact.py", "ddp_fork", "one").wait()
    (warning,) = job.warnings
    assert (
        got(job) == [(1, None, None)] and "gets None for the artifact 'data:latest', since W&B is not online" in warning
    )
