"""What the logger and the Accelerate tracker share: holding a session, and taking it along in a pickle."""

import abc
from collections.abc import Iterable
from typing import Any

from lightning_wandb_xla.session import format1
from lightning_wandb_xla.session.session import Session


class Holder:
    _session: Any = None
    _copy: object = None

    def _hold(self, session: Session | None) -> None:
        if self._session is not None:
            self._session.loggers.discard(self)
        self._session = session
        if session is not None:
            session.loggers.add(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_watches": self._session.watches.as_data(self._copy) if self._session else []}
        state.pop("_copy", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(format1.migrated(state))
        session, watches = state.pop("_session", None), state.pop("_watches", [])
        for name, value in state.items():
            setattr(self, name, value)
        self._hold(session)
        self._copy = session and session.watches.restore(watches)


class Logger(Holder, abc.ABC):
    """What our hooks need of our logger."""

    @abc.abstractmethod
    def _has_session(self, creates: bool = False) -> bool: ...

    @abc.abstractmethod
    def _follow_arguments(self) -> None: ...

    @abc.abstractmethod
    def _follow_trainer(self, trainer: Any) -> None: ...

    @abc.abstractmethod
    def _takes_tensors(self) -> bool: ...


def ours(candidates: Iterable[Any]) -> list[Logger]:
    return [one for one in candidates if issubclass(type(one), Logger) and one._has_session()]


def sessions(candidates: Iterable[Any]) -> list[Session]:
    return list(dict.fromkeys(logger._session for logger in ours(candidates)))
