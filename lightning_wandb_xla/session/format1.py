"""Reads the pickles of format 1. They name what is here by its old places, which the package's ``__init__`` maps."""

from typing import Any

from lightning_wandb_xla.job import folder
from lightning_wandb_xla.job.run_info import RunInfo
from lightning_wandb_xla.session import stand_in, stored
from lightning_wandb_xla.session.session import Session


class Fields:
    """Takes the place of each of that format's classes. Unpickling fills it with the object's attributes."""


Handle = Journal = Watch = Recorder = Fields


def arrive(cls: type, key: str, init: dict[str, object], handle: Fields | None, state: dict[str, Any]) -> Session:
    info: object = None
    metadata: object = None
    if handle is not None:
        fields = vars(handle)
        info = {name: fields[name] for name in RunInfo._fields}
        metadata = {name: fields[name] for name in ("name", "config", "locked")} | {"tags": [], "notes": None}
    return stored.restore(
        {
            "version": 1,
            "key": key,
            "process": None,
            "folder": folder.path_for(key),
            "init": init,
            "features": {name: state[name] for name in ("per_core", "defer", "axis")},
            "service": state["service"],
            "handle": info,
            "details": metadata,
            "finished": state["finished"],
            "predates_workers": state["known_from_birth"],
            "buffer": vars(state["journal"]),
        }
    )


def StandIn(session: Session) -> stand_in.StandIn:
    return session.stand_in


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a logger's or a tracker's attributes, under today's names."""
    state = dict(state)
    state["_session"] = session = state.pop("_recorder")
    watches = [{name.lstrip("_"): value for name, value in vars(watch).items()} for watch in state["_watches"]]
    names = ("kinds", "freq", "log_graph", "index", "everywhere")
    state["_watches"] = [(watch["model"], {name: watch[name] for name in names}) for watch in watches]
    if "_wandb_init" in state:  # it held only some of the arguments
        state["_wandb_init"] = state["_wandb_init"] | session.init
        del state["_uses_tensorboard"]
        if session.info and session.info.tensorboard:
            state["_wandb_init"]["sync_tensorboard"] = True
    return state
