"""What a logger was asked for: all that is needed to open its run, here or in a worker."""

from typing import Any, NamedTuple


class Options(NamedTuple):
    """The logger's own arguments."""

    per_core: bool = False
    defer: bool = True
    #: Plot against Lightning's step, and not against wandb's.
    axis: bool = True
    stall_timeout: float | None = None
    health: bool = False
    #: It is left out of pickles, since a worker learns of it from its first checkpoint.
    log_model: bool = False

    @property
    def monitors(self) -> bool:
        return self.health or self.stall_timeout is not None

    @property
    def needs_own_values(self) -> bool:
        """Whether it matters what each core has given to ``self.log``, before any reduction."""
        return self.per_core or self.health

    @property
    def has_companions(self) -> bool:
        """Whether each host but the writer's has a run of its own from the start."""
        return self.per_core or self.health


class Plan(NamedTuple):
    #: The arguments for ``wandb.init``.
    init: dict[str, Any]
    options: Options
    #: Where the writer is to create the run: the launcher's service, which outlives the writer.
    service: str | None = None

    def with_arguments(self, arguments: dict[str, Any]) -> "Plan":
        """Return the plan with these arguments of ``wandb.init``. None takes one out."""
        return self._replace(init={name: new for name, new in {**self.init, **arguments}.items() if new is not None})
