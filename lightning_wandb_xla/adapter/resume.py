"""Our entry in a checkpoint, and how to read it back without running the file's code or loading its weights."""

import contextlib
import os
import pickle
import zipfile
from typing import IO, Any

import torch
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from lightning_wandb_xla.client.arguments import InitArguments
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.util.log import say

KEY = "lightning_wandb_xla"
#: The config key that names the run which a checkpoint came from.
ORIGIN = "origin_run"
#: Later versions may add fields, and must keep ``id``, ``project`` and ``entity``.
VERSION = 1
_ENDINGS = (".ckpt", ".pt", ".pth", "")


def entry(sessions: list[Session]) -> dict[str, object]:
    """Return what a checkpoint gets for the first of these runs: nothing if that is disabled, or does not exist."""
    info = sessions and sessions[0].info
    if not info or info.service is None:
        return {}
    return {KEY: {"version": VERSION, "id": info.id, "project": info.project, "entity": info.entity}}


def run_in(checkpoint: object) -> dict[str, str] | None:
    found = isinstance(checkpoint, dict) and checkpoint.get(KEY)
    if isinstance(found, dict) and isinstance(found.get("id"), str):
        return found
    return None


def named_by(where: "str | os.PathLike[str]", init: InitArguments) -> InitArguments:
    """Return ``wandb.init``'s arguments for the run that the checkpoint names, if any. ``init`` must agree."""
    fs, path = url_to_fs(os.fspath(where))
    file = _newest(fs, path)
    if file is None:
        return {}
    try:
        run = _run_in_file(fs, file)
    except Exception as error:
        raise ValueError(
            f"resume_from_checkpoint: {file} is corrupt, or is not a checkpoint ({error!r}). Remove it, or name"
            " another file."
        ) from error
    if run is None:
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


def _newest(fs: AbstractFileSystem, path: str) -> str | None:
    if not fs.exists(path):
        return None
    if fs.isfile(path):
        return path

    named = [file for file in fs.find(path) if os.path.splitext(file)[1] in _ENDINGS]
    visible = [file for file in named if not os.path.basename(file).startswith(".")]
    files = [file for file in visible if fs.exists(file)]  # a link may be dangling
    newest_first = sorted(files, key=lambda file: (fs.modified(file), file), reverse=True)
    return next((file for file in newest_first if _is_checkpoint(fs, file)), None)


def _is_checkpoint(fs: AbstractFileSystem, file: str) -> bool:
    """Fabric gives its files no fixed ending, so another kind of file counts only if it names a run."""
    # A sharded checkpoint is a folder that keeps all but the weights in meta.pt.
    if file.endswith((".ckpt", ".ckpt/meta.pt")):
        return True
    with contextlib.suppress(Exception):
        return _run_in_file(fs, file) is not None
    return False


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
        return _Inert

    def persistent_load(self, saved_id: object) -> None:
        return None
