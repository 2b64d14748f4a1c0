"""Whether a user's unit test has mocked wandb. The logger then is the stock logger, and has no session."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import wandb

from lightning_wandb_xla.run.stand_in import StandIn
from lightning_wandb_xla.upstream import wandb_run
from lightning_wandb_xla.upstream.torch import not_compiled

F = TypeVar("F", bound=Callable[..., Any])


def is_mocked(experiment: object) -> bool:
    """Whether wandb or the given run is a mock. The session judges a plain ``wandb.init`` wrapper by its result."""
    module = sys.modules.get("wandb")
    if module is not wandb or not isinstance(module, types.ModuleType) or hasattr(wandb.init, "mock_calls"):
        return True
    return not (experiment is None or isinstance(experiment, StandIn) or wandb_run.is_real(experiment))


def or_stock(creates: bool) -> Callable[[F], F]:
    """Make a method call the stock logger's if wandb is mocked. ``creates``: the method would open the run."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def call(logger: Any, *args: Any, **kwargs: Any) -> Any:
            if logger._has_session(creates):
                return method(logger, *args, **kwargs)
            stock = getattr(logger._stock(), method.__name__)
            return stock(*args, **kwargs) if isinstance(stock, types.MethodType) else stock  # else it is a property

        return cast(F, not_compiled(call))

    return decorate
