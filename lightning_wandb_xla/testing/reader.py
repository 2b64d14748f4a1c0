"""Reads a run back from the ``.wandb`` file that wandb's service wrote."""

import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import ConfigItem, Record  # type: ignore[attr-defined]

# The file is a LevelDB log: blocks of 32 KiB, which hold checksummed fragments of protobuf records.
_MAGIC = b":W&B\xe1\xbe\x00"
_BLOCK = 32 * 1024
_FRAGMENT = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


@dataclass
class Run:
    """What a run holds. ``exit_code`` is None until it is finished."""

    id: str = ""
    name: str = ""
    project: str = ""
    entity: str = ""
    group: str = ""
    job_type: str = ""
    notes: str = ""
    sweep: str = ""
    tags: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    console: list[str] = field(default_factory=list)
    #: The names of the files that were saved to the run.
    files: list[str] = field(default_factory=list)
    #: Each has a ``name``, ``type``, ``aliases``, ``metadata`` and ``files``: a name's URI, if it is a reference.
    artifacts: list[dict[str, Any]] = field(default_factory=list)
    exit_code: int | None = None
    preempted: bool = False
    #: The run's folder, if it was read from disk.
    path: Path | None = None

    def series(self, key: str, axis: str = "trainer/global_step") -> list[tuple[int | None, Any]]:
        """Return the step and the value of each row that has ``key``, in the order in which they were logged.

        >>> Run(history=[{"loss": 0.5, "trainer/global_step": 0}, {"other": 1}]).series("loss")
        [(0, 0.5)]
        """
        return [(row.get(axis), row[key]) for row in self.history if key in row]


def read_runs(folder: "str | os.PathLike[str]") -> list[Run]:
    """Return every run below ``folder``, in the order of their folders' names, which begin with the start time."""
    files = {file.resolve() for file in Path(folder).rglob("run-*.wandb")}
    return [_read(file) for file in sorted(files, key=lambda file: file.parent.name)]


def read_run(path: "str | os.PathLike[str]") -> Run:
    """Return the run in a ``.wandb`` file, or the only one below a folder. Of an open run, it gives what is on disk."""
    runs = [_read(Path(path))] if os.path.isfile(path) else read_runs(path)
    if len(runs) != 1:
        raise ValueError(f"Expected one run in {path}, but found {len(runs)}. Name its own folder, or use read_runs().")
    return runs[0]


def _records(file: Path) -> Iterator[Record]:
    data = file.read_bytes()
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ValueError(f"{file} is not a .wandb file of a version that we know.")
    position, record = len(_MAGIC), b""
    while position + _FRAGMENT.size <= len(data):
        room = _BLOCK - position % _BLOCK
        checksum, size, kind = _FRAGMENT.unpack_from(data, position)
        if room < _FRAGMENT.size or kind == 0:  # padding
            position += room
            continue
        start = position + _FRAGMENT.size
        position = start + size
        if position > len(data):  # still being written
            return
        if zlib.crc32(bytes([kind]) + data[start:position]) != checksum:
            raise ValueError(f"{file} is corrupt near byte {start}.")
        record += data[start:position]
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(record)
            record = b""


def _apply(target: dict[str, Any], items: Iterable[ConfigItem], remove: bool = False) -> dict[str, Any]:
    """Set the items, or remove them. Those of a summary and of a row have the same fields as a config's."""
    for item in items:
        *parents, leaf = item.nested_key or [item.key]
        node = target
        for key in parents:
            if not isinstance(node.get(key), dict):
                node[key] = {}
            node = node[key]
        if remove:
            node.pop(leaf, None)
        else:
            node[leaf] = json.loads(item.value_json)
    return target


def _read(file: Path) -> Run:
    run = Run(path=file.parent)
    unfinished: dict[int, str] = {}  # the last line of each stream
    for record in _records(file):
        kind = record.WhichOneof("record_type")
        body = getattr(record, kind) if kind else record
        if kind == "run":
            run.id, run.name, run.project, run.entity = body.run_id, body.display_name, body.project, body.entity
            run.group, run.job_type, run.notes, run.sweep = body.run_group, body.job_type, body.notes, body.sweep_id
            run.tags = list(body.tags)
            _apply(run.config, body.config.update)
        elif kind == "history":
            run.history.append(_apply({}, body.item))
            _apply(run.summary, body.item)
        elif kind in ("config", "summary"):
            _apply(_apply(getattr(run, kind), body.update), body.remove, remove=True)
        elif kind in ("output", "output_raw"):
            *lines, unfinished[body.output_type] = (unfinished.get(body.output_type, "") + body.line).split("\n")
            run.console += lines
        elif kind == "files":
            run.files += [one.path for one in body.files if one.path not in run.files]
        elif kind == "artifact":
            run.artifacts.append(
                {
                    "name": body.name,
                    "type": body.type,
                    "aliases": list(body.aliases),
                    "files": {entry.path: entry.ref or None for entry in body.manifest.contents},
                    "metadata": json.loads(body.metadata or "{}"),
                }
            )
        elif kind == "exit" and run.exit_code is None:
            run.exit_code = body.exit_code
        elif kind == "preempting":
            run.preempted = True
    run.console += filter(None, unfinished.values())
    run.config.pop("_wandb", None)
    return run
