"""Routes what the script logs: to the run, to the buffer or nowhere, as the caller's role says.

Not guaranteed: any order between rows from different threads of the writer.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from lightning_wandb_xla import deadline
from lightning_wandb_xla.ranks import cores
from lightning_wandb_xla.ranks.cores import ONLY_CORE
from lightning_wandb_xla.run import buffer, changes
from lightning_wandb_xla.run.buffer import Call
from lightning_wandb_xla.run.connection import Connection
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.session import artifacts, opener
from lightning_wandb_xla.session.context import DEADLINE, Context
from lightning_wandb_xla.session.role import Role
from lightning_wandb_xla.session.state import Event, Phase
from lightning_wandb_xla.upstream.torch import not_compiled


@contextlib.contextmanager
def in_use(context: Context) -> Iterator[None]:
    """Keep the run from being set aside. If another thread has just begun to, wait: it can be opened again then."""
    context.uses.add(token := object())
    try:
        if context.state.is_superseded:
            context.apply(Event.USED_AGAIN, quietly=True)
        if context.state.phase is Phase.ENDING and not deadline.in_background():
            with deadline.holding(context.ending, DEADLINE):
                pass
        yield
    finally:
        context.uses.discard(token)


@not_compiled
def log(context: Context, row: Row, on_every_core: bool = True) -> None:
    """Record a row. We may change its ``data``. Without ``on_every_core``, the caller may log it alone."""
    with in_use(context):
        core, connection = context.core(), opener.open_for_writer(context)
        if connection is not None or context.role() is not Role.STAND_IN:
            context.mark_used()
        if connection is None:
            _decline(context, ("log", ({"_timestamp": time.time(), **row.data}, row.step, row.commit), {}))
            # A core goes on holding what the others hold, even if the run is finished: they may not know.
            if core is None or not on_every_core or cores.is_helper_process():
                return
        _record(context, row, core or ONLY_CORE, connection, on_every_core)


def _record(context: Context, row: Row, core: cores.Core, connection: Connection | None, on_every_core: bool) -> None:
    recorder, defer = context.channel.recorder, context.plan.options.defer
    further = [] if context.state.is_over else context.features.each(lambda feature: feature.on_row(row, core))
    for one, sink in [(row, connection), *further]:
        recorder.record(one, core, sink, defer, on_every_core)


def call(context: Context, call: Call) -> Any:
    """Make any other call of the run's, and return its result."""
    with in_use(context):
        if (connection := opener.open_for_writer(context)) is None:
            _decline(context, call)
            is_look_up = call[0] == "use_artifact" and not context.state.is_over
            return artifacts.look_up(context, *call[1], **call[2]) if is_look_up else None
        return buffer.perform(connection.run, call) if connection.run and not connection.is_dead else None


def _decline(context: Context, call: Call) -> None:
    role = context.role()
    if role is Role.BUFFER:
        context.buffer.add(call)
        if context.buffer.is_full:
            opener.assume_single_process(context)
    elif role is Role.TOO_LATE and context.state.mock is None and (context.core() or ONLY_CORE).ordinal == 0:
        context.once("finished", "This logger's run has been finished, so what is logged now is not recorded.")


def update_arguments(context: Context, changed: dict[str, Any], source: str) -> None:
    """Follow new arguments for ``wandb.init``, as far as that is still possible."""
    if (handle := context.learn_handle()) is None:
        context.plan = context.plan.with_arguments(changed)
        context.on_change(context)
    elif run := opener.live_run(context):
        changed = {name: value for name, value in changed.items() if value is not None}
        changes.apply(run, changed)
        if late := changes.too_late(changed, context.plan.init, handle):
            context.once(
                (source, *late),
                f"The logger had already created its run, so {source} cannot change its {', '.join(late)}. Give"
                " that to the logger's constructor, or pass eager=False to have the run created on first use.",
            )
