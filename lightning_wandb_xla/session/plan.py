"""What is needed to open a logger's run, here or in a worker, and the two ways to open it."""

import os
import secrets
from typing import Any, NamedTuple

from lightning_wandb_xla.job.handle import Details, Handle
from lightning_wandb_xla.notices import Once
from lightning_wandb_xla.ranks import hosts
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.run import opening, options, report
from lightning_wandb_xla.upstream import wandb_service


class Features(NamedTuple):
    per_core: bool = False
    defer: bool = True
    #: Plot against Lightning's step, and not against wandb's.
    axis: bool = True
    stall_timeout: float | None = None
    health: bool = False

    @property
    def monitors(self) -> bool:
        return self.health or self.stall_timeout is not None

    @property
    def has_companions(self) -> bool:
        """Whether each host but the writer's has a run of its own from the start."""
        return self.per_core or self.health


class Plan(NamedTuple):
    #: The arguments for ``wandb.init``.
    init: dict[str, Any]
    features: Features
    #: Where the writer is to create the run: the launcher's service, which outlives the writer.
    service: str | None = None

    def prepared(self, once: Once) -> "Plan":
        """In a launcher that leaves creation to the writer: log in, and start the service."""
        init = self.init
        if hosts.may_be_pod():  # only the writer's host needs the key, and a host that raised would strand the others
            with once.trying("log in to W&B on this host"):
                init = opening.log_in(init)
        elif not hosts.has_nonzero_rank():
            init = opening.log_in(init)
        return self._replace(init=init, service=None if options.mode(init) == "disabled" else wandb_service.start())

    def continuing(self, run_id: str, last: Details | None) -> "Plan":
        """The first arguments would undo what has been changed since. A failure that still stands is shown anew."""
        plan = self._replace(init=options.placed_in_sweep(options.continuing(self.init, run_id), None))
        if last is None:
            return plan
        tags = [report.CLEARED if tag == report.TAG else tag for tag in last.tags]
        return plan.changed({"name": last.name, "tags": tags or None, "notes": last.notes, "config": last.config})

    def changed(self, arguments: dict[str, Any]) -> "Plan":
        """None takes an argument out."""
        return self._replace(init={name: new for name, new in {**self.init, **arguments}.items() if new is not None})

    def create(self, core: Core | None) -> Any:
        init = self.init
        if (
            (self.features.per_core or self.features.monitors)
            and hosts.may_span_hosts(core)
            and not os.environ.get("WANDB_RUN_GROUP")
        ):
            run_id = options.named_id(init) or secrets.token_hex(4)  # the other hosts' runs will share its group
            init = {"group": run_id, **init, "id": run_id}
        return opening.create(init, self.service, self.features.axis)

    def attach(self, handle: Handle, details: Details | None, is_in_its_job: bool) -> tuple[Any, str | None]:
        """The run, or else why training has to go on without it."""
        try:
            return opening.attach(handle, details, self.init), None
        except ConnectionError as error:
            if is_in_its_job:
                return None, f"this process cannot reach the run ({error})"
            raise RuntimeError(
                f"Cannot reach W&B run {handle.id}: {error}. The process that constructed this logger has ended, or is"
                f" on another host. Construct a logger here instead; pass id={handle.id!r} to continue that run."
            ) from error
