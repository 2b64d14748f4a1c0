"""What other processes know of a run. It is plain data, with no live object and no credential.

Pickles of the logger hold these fields by name, so to rename one is to make a new format.
"""

from typing import NamedTuple


class RunInfo(NamedTuple):
    """Names a run, and says how to attach to it. It is small, since every pickle of the logger holds it."""

    id: str
    name: str | None
    project: str | None
    entity: str | None
    group: str | None
    url: str | None
    dir: str
    #: The address of wandb's service, or None for a disabled run.
    service: str | None
    tensorboard: bool
    console: str


class RunMetadata(NamedTuple):
    """A run's config and labels. They may change and be of any size, and so travel through the shared folder."""

    config: dict[str, object]
    #: The keys of the config that a sweep has set.
    locked: list[str]
    name: str | None
    tags: list[str]
    notes: str | None
