"""What the logger and the Accelerate tracker share: holding a session, and taking it along in a pickle."""

import abc
from collections.abc import Iterable
from typing import Any

from lightning_wandb_xla.compat import format1
from lightning_wandb_xla.session import Session


class Holder(abc.ABC):  # noqa: B024 (laid out as Lightning's loggers are, so that a subclass's bases can be reordered)
    #: None in a logger that has found wandb mocked, and so is the stock logger.
    _held: Session | None = None
    #: Tells this copy's watches from those of other copies.
    _copy: object = None

    @property
    def _session(self) -> Session:
        assert self._held is not None
        return self._held

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_held", "_copy")}
        watches = [] if self._held is None else self._held.watches.as_data(self._copy)
        return {**state, "_session": self._held, "_watches": watches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(format1.migrated(state))
        session, watches = state.pop("_session", None), state.pop("_watches", [])
        for name, value in state.items():
            setattr(self, name, value)
        self._held = session
        self._copy = session and session.watches.restore(watches)


class Logger(Holder):
    """What our hooks need of our logger."""

    @abc.abstractmethod
    def _has_session(self, creates: bool = False) -> bool: ...

    @abc.abstractmethod
    def _follow_arguments(self) -> None: ...

    @abc.abstractmethod
    def _follow_trainer(self, trainer: Any) -> None: ...

    @abc.abstractmethod
    def _follow_model(self, model: Any) -> None: ...

    @abc.abstractmethod
    def _takes_tensors(self) -> bool: ...


def ours(candidates: Iterable[Any]) -> list[Logger]:
    return [one for one in candidates if issubclass(type(one), Logger) and one._has_session()]


def sessions(candidates: Iterable[Any]) -> list[Session]:
    return list(dict.fromkeys(logger._session for logger in ours(candidates)))
