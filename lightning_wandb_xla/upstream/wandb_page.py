"""Asks the W&B server what a run's page shows. ``wandb.Api`` would log in again, for the whole process."""

from typing import Any, NamedTuple

import requests

from lightning_wandb_xla import notices

#: The seconds to wait for the server. A failure is shown that much later if it is down.
TIMEOUT = 3.0
_QUERY = """query RunLabels($entity: String!, $project: String!, $name: String!) {
    project(name: $project, entityName: $entity) { run(name: $name) { displayName tags notes group } }
}"""


class Page(NamedTuple):
    name: str | None
    tags: list[str]
    notes: str | None
    group: str | None


def labels(run: Any) -> Page | None:
    """Return None for an offline run, and if the server does not say."""
    settings = run._settings
    if settings.mode != "online":
        return None
    try:
        answer = requests.post(
            f"{settings.base_url}/graphql",
            json={"query": _QUERY, "variables": {"entity": run.entity, "project": run.project, "name": run.id}},
            auth=("api", settings.api_key) if settings.api_key else None,  # else from ~/.netrc
            headers=settings.x_extra_http_headers,
            timeout=TIMEOUT,
        )
        found = answer.json()["data"]["project"]["run"]
        return Page(found["displayName"], list(found["tags"] or ()), found["notes"], found["group"])
    except (requests.RequestException, LookupError, TypeError):
        notices.log.debug("Could not read the run's labels from the server", exc_info=True)
        return None
