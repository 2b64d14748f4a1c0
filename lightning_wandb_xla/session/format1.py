"""Reads the pickles of format 1. They name what is here by its old places, which only import it."""

from typing import Any

from lightning_wandb_xla.job import folder, handle
from lightning_wandb_xla.session import Session, stored


class Handle:
    """A handle of format 1.

    Unpickling fills it with the fields of today's ``Handle``, and with ``config`` and ``locked``.
    """


class Journal:
    """The buffered calls of format 1.

    Unpickling fills it with ``config`` and ``calls``.
    """


def arrive(cls: type, key: str, init: dict[str, Any], old: Handle | None, state: dict[str, Any]) -> Session:
    facts = dict(vars(old)) if old else {}
    details: dict[str, Any] = {"name": facts.get("name"), "tags": [], "notes": None}
    details |= {name: facts.pop(name, None) for name in ("config", "locked")}
    return stored.restore(
        {
            "version": 1,
            "key": key,
            "process": None,
            "folder": folder.path_for(key),
            "init": init,
            "features": {name: state[name] for name in ("per_core", "defer", "axis")},
            "service": state["service"],
            "handle": old and {name: facts[name] for name in handle.Handle._fields},
            "details": old and details,
            "finished": state["finished"],
            "predates_workers": state["known_from_birth"],
            "buffer": vars(state["journal"]),
        }
    )


def StandIn(session: Session) -> Any:
    return session.stand_in


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Return a logger's or a tracker's attributes under today's names."""
    if "_recorder" not in state:
        return state
    state = dict(state)
    state["_session"] = session = state.pop("_recorder")
    watches = [vars(watch) for watch in state["_watches"]]
    names = {
        "kinds": "_kinds",
        "freq": "_freq",
        "log_graph": "_log_graph",
        "index": "index",
        "everywhere": "everywhere",
    }
    state["_watches"] = [(old["model"], {new: old[name] for new, name in names.items()}) for old in watches]
    if "_wandb_init" in state:  # it held only some of the arguments
        state["_wandb_init"] = {**state["_wandb_init"], **session.plan.init}
        del state["_uses_tensorboard"]
        state["_wandb_init"] |= (
            {"sync_tensorboard": True} if session.state.handle and session.state.handle.tensorboard else {}
        )
    return state
