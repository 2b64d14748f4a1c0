"""Our entry in a checkpoint, and how to read it back without running the file's code or loading its weights."""

import collections
import os
import pickle
import zipfile
from typing import IO, Any

import torch
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from lightning_wandb_xla.client.arguments import InitArguments
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.util.log import say, warn

KEY = "lightning_wandb_xla"
#: The config key that names the run which a checkpoint came from.
ORIGIN = "origin_run"
#: The entry is a key of a Trainer's checkpoint, and an attribute of Fabric's, whose keys are the script's alone. Later
#: versions may add fields, and must keep ``id``, ``project`` and ``entity``.
AS_KEY, AS_ATTRIBUTE = 1, 2
_ENDINGS = (".ckpt", ".pt", ".pth", "")


def entry(sessions: list[Session], version: int) -> dict[str, object]:
    """Return what a checkpoint gets for the first of these runs: nothing if that is disabled, or does not exist."""
    info = sessions and sessions[0].info
    if not info or info.service is None:
        return {}
    return {KEY: {"version": version, "id": info.id, "project": info.project, "entity": info.entity}}


def run_in(checkpoint: object) -> dict[str, str] | None:
    found = isinstance(checkpoint, dict) and getattr(checkpoint, KEY, checkpoint.get(KEY))
    if isinstance(found, dict) and isinstance(found.get("id"), str):
        return found
    return None


def named_by(where: "str | os.PathLike[str]", init: InitArguments) -> InitArguments:
    """Return ``wandb.init``'s arguments for the run that the checkpoint names, if any. ``init`` must agree."""
    fs, path = url_to_fs(os.fspath(where))
    file, run = _newest(fs, path)
    if run is None:
        if file:
            say(f"{file} names no W&B run, so a new run starts.")
        return {}
    if "fork_from" in init:
        raise ValueError("resume_from_checkpoint continues a run and fork_from starts a new one. Pass one of them.")
    named = {name: run[name] for name in ("id", "project", "entity") if run.get(name)}
    for name, value in named.items():
        if init.get(name, value) != value:
            raise ValueError(
                f"{name}={init[name]!r} clashes with resume_from_checkpoint: {file} belongs to {name} {value!r}."
                " Remove one of the two arguments."
            )
    return named


def _run_in_file(fs: AbstractFileSystem, file: str) -> dict[str, str] | None:
    with fs.open(file, "rb") as stream:
        return run_in(_load(stream))


def _load(stream: IO[bytes]) -> object:
    is_zip = stream.read(2) == b"PK"
    stream.seek(0)
    if is_zip:
        archive = zipfile.ZipFile(stream)
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _InertUnpickler(archive.open(name)).load()
    first = _InertUnpickler(stream).load()
    if first != torch.serialization.MAGIC_NUMBER:
        raise ValueError("it does not begin as torch's files do")
    # torch's older format is a row of pickles. The checkpoint follows the format's version and facts of the machine.
    return [_InertUnpickler(stream).load() for _ in range(3)][-1]


def _newest(fs: AbstractFileSystem, path: str) -> tuple[str | None, dict[str, str] | None]:
    """Return the newest checkpoint that is whole, if there is one, and the run that it names."""
    for file in _newest_first(fs, path):
        # Fabric gives its files no fixed ending, so another kind of file counts only if it names a run. A sharded
        # checkpoint is a folder that keeps all but the weights in meta.pt.
        is_checkpoint = file == path or file.endswith((".ckpt", ".ckpt/meta.pt"))
        try:
            run = _run_in_file(fs, file)
        except Exception as error:
            problem = f"resume_from_checkpoint: {file} is corrupt, or is not a checkpoint ({error!r})."
            if is_checkpoint and isinstance(error, OSError):  # it may be whole, and only out of reach
                raise
            if file == path:
                raise ValueError(f"{problem} Remove it, or name another file.") from error
            if is_checkpoint or isinstance(error, zipfile.BadZipFile):
                warn(f"{problem} The next newest file counts instead.")
        else:
            if run or is_checkpoint:
                return file, run
    return None, None


def _newest_first(fs: AbstractFileSystem, path: str) -> list[str]:
    if fs.isfile(path):
        return [path]
    files = [
        file
        for file in fs.find(path)
        if os.path.splitext(file)[1] in _ENDINGS and not os.path.basename(file).startswith(".")
        if fs.exists(file)  # a link may be dangling
    ]
    return sorted(files, key=lambda file: (fs.modified(file), file), reverse=True)


class _InertClass(type):
    def __call__(cls, *args: object, **kwargs: object) -> object:
        return cls

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Inert(metaclass=_InertClass):
    """Takes the place of every class, function and object in the pickle.

    It is its own instance, since a pickle may compute a class, such as a nested one, and then make an object of it.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        return cls


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return collections.OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert

    def persistent_load(self, saved_id: object) -> None:
        return None
