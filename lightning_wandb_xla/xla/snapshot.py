"""Keeps the values that XLA tensors have now, whatever happens to the tensors afterwards.

XLA is lazy, so a clone costs nothing yet and never changes. But it is not safe yet either:

- The clone of a computed tensor *borrows* that tensor's buffer, which the next sync may reuse for something else. So
  just before that sync, one small graph copies all such clones of a rank into packs of our own.
- The clone of a *pending* tensor would be one more output of the next sync's graph, which XLA would compile again. So
  if the original is the very same computation still, the sync computes that, and we clone it anew afterwards.
"""

import collections
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_wandb_xla.util import threads
from lightning_wandb_xla.xla import api


class Pack:
    """A tensor on the device that holds one value or several. ``unpack`` takes them out of its copy on the host."""

    def __init__(self, tensor: Tensor, unpack: Callable[[Tensor], Sequence[object]] = Tensor.unbind) -> None:
        self.tensor = tensor
        self.values: Sequence[object] = ()
        self._unpack = unpack

    def fill(self, on_host: Tensor) -> None:
        self.values = self._unpack(on_host)


#: For the index of each value, its pack and its position in that.
Places = dict[int, tuple[Pack, int]]


class Snapshot:
    """Some XLA tensors as they were when it was made.

    With ``on_every_rank=False`` the caller may be the only rank that makes it. It then runs no graph and keeps nothing
    alive across a sync, so a pending value is None if the script has dropped or changed the tensor by then.
    """

    def __init__(self, tensors: Sequence[Tensor], on_every_rank: bool = True) -> None:
        self.on_every_rank = on_every_rank
        #: On the host, once all have been read.
        self.values: list[Any] | None = None if tensors else []
        #: Whether the values can never be read.
        self.is_lost = False
        #: For the index of each pending tensor, a call that gives the original.
        self.pending: dict[int, Callable[[], Tensor | None]] = {}
        self.devices = {tensor.device for tensor in tensors}
        # Each value is in one of these four.
        self._clones: dict[int, Tensor] = {}
        self._in_sync: dict[int, Tensor] = {}
        self._packed: Places = {}
        self._on_host: dict[int, object] = dict.fromkeys(range(len(tensors)))
        #: Computed tensors that the values come from. Any other input can be looked at only under the device's lock.
        self.sources: list[Tensor] = []
        self._has_other_inputs = False
        self._computing = threads.new_lock()
        self._take(dict(enumerate(tensors)))

    def _take(self, tensors: dict[int, Tensor]) -> None:
        for index, tensor in tensors.items():
            original = api.unwrapped(tensor)
            self._clones[index] = self._clone(original)
            is_computed = api.is_computed(original)
            if is_computed:
                self.sources.append(original)
            self._has_other_inputs |= not is_computed
            if is_computed or api.borrows_a_buffer(original):
                self.pending.pop(index, None)
            else:
                self.pending[index] = _holding(original) if self.on_every_rank else weakref.ref(tensor)

    def computed_clones(self) -> dict[int, Tensor]:
        return {index: clone for index, clone in self._clones.items() if index not in self.pending}

    def pending_clones(self) -> list[Tensor]:
        return [self._clones[index] for index in self.pending]

    def _packs(self) -> list[Tensor]:
        return list({pack.tensor for pack, _ in self._packed.values()})

    def _forget_clones(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._clones.pop(index, None)

    @property
    def is_unread(self) -> bool:
        return self.values is None and not self.is_lost

    def unchecked(self) -> list[Tensor]:
        """Return the tensors that may depend on more than the ``sources``."""
        if not self._has_other_inputs:
            return []
        return [*self._clones.values(), *self._packs()]

    def may_be_read_alone(self) -> bool:
        """Whether a read needs nothing of any other rank."""
        return not self.pending

    def is_ready(self) -> bool:
        """Whether a read needs no graph, and the device has accepted those that compute the values. It never waits."""
        return not self.pending and api.are_filled(self.sources)

    def compute(self) -> None:
        """Start the graph that a read of the pending values would. Their clones then have buffers of their own."""
        with self._computing:
            api.compute(filter(api.is_pending, self.pending_clones()))
            self.sources += self.pending_clones()
            self._packed |= {index: (_in_buffer(self._clones.pop(index)), 0) for index in self.pending}
            self.pending = {}

    def move_to(self, places: Places) -> None:
        """Find the values that were not pending in these packs from now on."""
        with self._computing:
            self._forget_clones(places)
            self._packed |= places
            self.sources = self._packs()
            self._has_other_inputs = bool(self.pending)

    def stop_borrowing(self) -> None:
        """Read the computed values that no ``Copy`` has taken, since the script's buffers may be reused."""
        with self._computing:
            computed = self.computed_clones()
            if computed:
                self._on_host |= self._to_host(computed)
                self._forget_clones(computed)
                self.sources = []

    def locate(self) -> Places:
        """Return where each value is that is still on the device. None may be pending."""
        with self._computing:
            return self._packed | {index: (_in_buffer(clone), 0) for index, clone in self._clones.items()}

    def fill(self, places: Places) -> None:
        """Take the values from packs that have been read."""
        found = self._on_host | {index: pack.values[position] for index, (pack, position) in places.items()}
        if self.is_unread:  # another thread may have been quicker, and have let go of the packs since
            self.values = list(found.values())

    def release(self) -> None:
        """Let go of the device. What has not been read by now is lost."""
        self.is_lost = self.values is None
        self._clones, self._packed, self.sources, self.pending = {}, {}, [], {}

    def drop_pending(self) -> None:
        self._forget_clones(self.pending)
        self.pending = {}

    # Across a sync

    def before_sync(self) -> None:
        """Leave the pending values to their originals where those are unchanged, and else to the clones."""
        with self._computing:
            self._in_sync = self._unchanged()
            self._forget_clones(self._in_sync)
            if not self.on_every_rank:
                self._forget_clones(self.pending)
            self.pending = dict.fromkeys(self.pending, lambda: None)

    def after_sync(self) -> None:
        """Clone the originals anew. A value is still pending if the sync was for other tensors."""
        with self._computing:  # another thread would take it for readable before it is whole again
            originals = self._in_sync
            self._in_sync = {}
            self._has_other_inputs = False
            try:
                for index in self.pending.keys() - originals.keys():
                    if index not in self._clones or api.is_computed(self._clones[index]):
                        del self.pending[index]
                self.sources += self.computed_clones().values()
                self._take(originals)
            except RuntimeError:  # the graph did not compile, so its tensors have no value and would fail each sync
                self.release()

    def _unchanged(self) -> dict[int, Tensor]:
        """Return the originals of the pending values, where those are alive and still the same computation."""
        unchanged = {}
        for index, get_original in self.pending.items():
            original = get_original()
            if original is not None:
                original = api.unwrapped(original)
                if api.node_of(original) == api.node_of(self._clones[index]):
                    unchanged[index] = original
        return unchanged

    # What a subclass may do otherwise

    def shares_graphs(self) -> bool:
        """Whether it takes part in the rank's graphs. Under SPMD those span all hosts, and one may log alone."""
        return self.on_every_rank and not api.is_spmd_on_several_hosts()

    def _clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def _to_host(self, clones: dict[int, Tensor]) -> dict[int, Any]:
        packs = {index: _in_buffer(clone) for index, clone in clones.items()}
        _read_packs(packs.values())
        return {index: pack.values[0] for index, pack in packs.items()}


class Copy:
    """The one graph that copies the computed values of these snapshots. To trace it needs no wait for the device."""

    def __init__(self, snapshots: Iterable[Snapshot]) -> None:
        alike = collections.defaultdict(list)  # few buffers are quicker to make and to read than many
        for snapshot in snapshots:
            if snapshot.shares_graphs():
                for index, clone in snapshot.computed_clones().items():
                    alike[api.kind(clone)].append((snapshot, index, clone))
        self._tensors: list[Tensor] = []
        self.places: dict[Snapshot, Places] = collections.defaultdict(dict)
        for members in alike.values():
            clones = [clone for _, _, clone in members]
            pack = Pack(torch.stack(clones))
            self._tensors += [pack.tensor, *api.mark_repeats(clones)]
            for position, (snapshot, index, _) in enumerate(members):
                self.places[snapshot][index] = pack, position

    def start(self) -> None:
        api.compute(self._tensors)
        for snapshot, places in self.places.items():
            snapshot.move_to(places)


def wait_for_dispatch(snapshots: Iterable[Snapshot]) -> None:
    """Wait for the lock of these snapshots' device. Raises its error, if it has one."""
    for device in {device for snapshot in snapshots for device in snapshot.devices}:
        api.wait_for_dispatch(device)


def have_all_inputs(snapshots: Sequence[Snapshot]) -> bool:
    """Return False if a graph has failed that some value depends on. Call ``wait_for_dispatch`` first."""
    sources = [source for snapshot in snapshots for source in snapshot.sources]
    unchecked = [tensor for snapshot in snapshots for tensor in snapshot.unchecked()]
    return api.are_filled(sources) and api.has_all_inputs(unchecked)


def read(snapshots: Iterable[Snapshot]) -> None:
    """Read their values in one transfer. The rank's graphs stay the same, whichever snapshots it has read."""
    places = {snapshot: snapshot.locate() for snapshot in snapshots}
    _read_packs({pack for found in places.values() for pack, _ in found.values()})
    for snapshot, found in places.items():
        snapshot.fill(found)


def _read_packs(packs: Iterable[Pack]) -> None:
    unread = [pack for pack in packs if not pack.values]
    for pack, on_host in zip(unread, api.read([pack.tensor for pack in unread], is_deferred=True), strict=True):
        pack.fill(on_host)


def _holding(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def _in_buffer(clone: Tensor) -> Pack:
    """Return the buffer that has a clone's value. To read a clone that still borrows it would run a graph."""
    buffer, dtype = clone if api.is_computed(clone) else api.inputs([clone])[0], clone.dtype
    return Pack(buffer, lambda on_host: [on_host.to(dtype)])
