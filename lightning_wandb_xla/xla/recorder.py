"""Queues a session's rows on XLA, where their tensors are read a few syncs later."""

from collections.abc import Callable, Iterable

from torch import Tensor

from lightning_wandb_xla.client.rows import STEP_KEY, Row
from lightning_wandb_xla.client.sender import NOT_COMPUTED
from lightning_wandb_xla.session.values import Recorder, Sink, make_all_plain, make_plain
from lightning_wandb_xla.util import nested, xla
from lightning_wandb_xla.xla import api, lone_keys
from lightning_wandb_xla.xla.lazy_row import LazyRow, can_wait
from lightning_wandb_xla.xla.reads import by_rank, is_only_rank, of_this_rank, patches, raise_error
from lightning_wandb_xla.xla.snapshot import Snapshot

_NO_TENSORS = Snapshot([])
_GONE = (
    "{!r} is left out: it was gone or had changed before its step ran, and one core alone cannot run its collective."
    " Call torch_xla.sync() on every core before you log it."
)


class DeferringRecorder(Recorder):
    """Hands each row to the calling rank's ``DeferredReads``, and from there to the sender."""

    def record_tensors(self, row: Row, sink: Sink | None, on_every_rank: bool) -> None:
        """Do the same to each XLA tensor on every rank, whether or not it has a ``sink``."""
        defers = self.session.options.defer and api.can_defer()
        is_alone = not on_every_rank and not is_only_rank()
        late = {key: value for key, value in row.data.items() if defers and _is_read_later(value, is_alone)}
        row.data.update(dict.fromkeys(late))  # they keep their places, and the row keeps no tensor alive
        make_all_plain(row, sink)
        lazy = LazyRow(late, not is_alone)

        def send() -> None:
            values = lazy.get()
            if type(values.get(STEP_KEY)) is float:  # `step` was logged as a metric
                values[STEP_KEY] = int(values[STEP_KEY])
            row.data.update(values)
            for key in lazy.outline:
                if key in values:
                    make_plain(row.data, key, sink)
                else:
                    del row.data[key]
                    self.session.warnings.warn_once(key, _GONE.format(key))
            if sink and len(values) < len(lazy.outline):
                self.session.lost_rows.add("a value of theirs was gone before its step ran", warn=False)
            if row.on_read:
                row.on_read(row.data)
            if sink:
                sink.add(row)

        if on_every_rank:
            lone_keys.note(self.session, lazy.pending_keys)
        work = None if sink is None and row.on_read is None else send
        self.when_read(lazy, lazy.pending_keys, work, rows=sink is not None)

    def when_read(
        self,
        snapshot: Snapshot,
        keys: Iterable[object],
        work: Callable[[], None] | None,
        rows: int,
        is_quick: bool = False,
    ) -> None:
        """Do ``work`` on the sender's thread once the snapshot has been read. Without any, the rank only holds it.

        ``keys`` name its pending values, and ``rows`` are lost if it cannot be read.
        """

        def send() -> None:
            if snapshot.is_lost:
                self.session.lost_rows.add(NOT_COMPUTED, rows)
            else:
                self.session.sender.put(work, rows, is_quick)  # type: ignore[arg-type]

        of_this_rank().hold(snapshot, self, keys, work and send, rows)

    def after_rows(self, work: Callable[[], None], rows: int = 0, is_quick: bool = False) -> None:
        self.when_read(_NO_TENSORS, (), work, rows, is_quick)

    def read_media(self, key: str, value: object, is_wanted: bool) -> object:
        """Read it in one transfer, since wandb builds media at once. Every rank reads a pending tensor."""
        raise_error()
        tensors = list(filter(api.is_on_xla, nested.leaves(value)))
        if any(map(api.is_pending, tensors)):
            lone_keys.note(self.session, [key])
        elif not is_wanted and not xla.is_spmd():
            return value
        if tensors:
            on_host = iter(api.read(list(map(Tensor.detach, tensors))))
            value = nested.map_leaves(value, lambda leaf: next(on_host) if api.is_on_xla(leaf) else leaf)
        return super().read_media(key, value, is_wanted)

    def flush(self, of_every_rank: bool) -> None:
        for reads in list(by_rank.values()):
            if of_every_rank or reads is of_this_rank():
                reads.flush()

    def has_pending(self) -> bool:
        return bool(of_this_rank().pending_on_every_rank())

    def drain(self, has_failed: bool) -> None:
        reads = of_this_rank()
        try:
            if not has_failed:  # the other ranks hold the same, and will compute it too
                reads.compute_the_rest()
        finally:
            with self.session.warnings.warn_on_error("read the last rows from the device"):
                reads.drain_or_drop()
            with self.session.warnings.warn_on_error("give the other loggers their last rows"):
                reads.calls.make()
            reads.calls.remove_patches()
            patches.release(reads)  # the next snapshot brings them back

    def held_rows(self) -> int:
        return sum(reads.rows_of(self) for reads in list(by_rank.values()))


def _is_read_later(value: object, is_alone: bool) -> bool:
    """A rank that logs alone cannot keep a pending tensor alive. So it reads that at once, unless that would hang."""
    try:
        tensors = list(filter(can_wait, nested.leaves(value)))
    except RecursionError:  # it contains itself, which `make_plain` refuses
        return False
    if is_alone and any(map(api.is_pending, tensors)):
        return xla.is_spmd() or api.needs_other_ranks(tensors)
    return bool(tensors)
