"""What the logger and the Accelerate tracker share: holding a session, and taking it along in a pickle."""

import abc
from collections.abc import Iterable
from typing import Any

from typing_extensions import Self

from lightning_wandb_xla.session import stored  # noqa: F401 (it says how a session is pickled)
from lightning_wandb_xla.session.session import Session


class SessionHolder(abc.ABC):
    _session: Session
    #: Tells the watches of an unpickled copy from those of other copies.
    _copy: object = None

    def _hold(self, session: Session) -> None:
        self._session = session
        session.add_holder(self)

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        copy._hold(self._session)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_copy"}
        watches = self._session.watches().as_data(self._copy) if self._session.has_watches else []
        return {**state, "_watches": watches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_recorder" in state:
            from lightning_wandb_xla.session import format1

            state = format1.migrated(state)
        vars(self).update(state)
        watches = vars(self).pop("_watches")
        self._hold(self._session)
        self._copy = self._session.watches().restore(watches) if watches else object()


def is_ours(candidate: object) -> bool:
    """Whether it is our logger, with a real run. ``isinstance`` would pass a mock with a spec."""
    return issubclass(type(candidate), SessionHolder) and not candidate._session.is_mocked  # type: ignore[attr-defined]


def sessions_of(candidates: Iterable[Any]) -> list[Session]:
    """Return the sessions of those that are our loggers, each once."""
    return list(dict.fromkeys(candidate._session for candidate in candidates if is_ours(candidate)))
