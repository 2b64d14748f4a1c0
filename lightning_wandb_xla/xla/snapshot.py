"""Keeps the values that XLA tensors have now, whatever happens to the tensors afterwards.

XLA is lazy, so a clone costs nothing yet and never changes. But it is not safe yet either:

- The clone of a computed tensor *borrows* that tensor's buffer, which the next sync may reuse for something else. So
  such clones are packed into one tensor, which a small graph of its own computes before that sync.
- The clone of a *pending* tensor would be one more output of the next sync's graph, which XLA would compile again. So
  if the original is the very same computation still, the sync computes that, and we clone it anew afterwards.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_wandb_xla.upstream import xla, xla_tensors


class Snapshot:
    """Some XLA tensors as they were when it was made.

    With ``on_every_core=False`` the caller may be the only core that makes it. It then runs no graph and keeps nothing
    alive across a sync, so a pending value is None if the script has dropped or changed the tensor by then.
    """

    def __init__(self, tensors: Sequence[Tensor], on_every_core: bool = True) -> None:
        self.on_every_core = on_every_core
        #: On the host, once all have been read.
        self.values: list[Any] | None = None if tensors else []
        #: Whether the values can never be read.
        self.is_lost = False
        #: For the index of each pending tensor, a call that gives the original.
        self.pending: dict[int, Callable[[], Tensor | None]] = {}
        self._devices, self._size = {tensor.device for tensor in tensors}, len(tensors)
        # Each value is in one of these four.
        self._clones: dict[int, Tensor] = {}
        self._in_sync: dict[int, Tensor] = {}
        self._packs: list[tuple[list[int], Tensor]] = []
        self._on_host: dict[int, Any] = {}
        #: Computed tensors that the values come from. Any other input can be looked at only under the device's lock.
        self._sources: list[Tensor] = []
        self._has_other_inputs = False
        self._computing = threading.RLock()
        if tensors:
            self._take(dict(enumerate(tensors)))

    def _take(self, tensors: dict[int, Tensor]) -> None:
        """Clone the tensors, and do all else that needs no lock: the device may be idle when we next hold that."""
        for index, tensor in tensors.items():
            original = xla_tensors.unwrapped(tensor)
            self._clones[index] = self._clone(original)
            if is_computed := xla_tensors.is_computed(original):
                self._sources.append(original)
            self._has_other_inputs |= not is_computed
            if is_computed or xla_tensors.borrows_a_buffer(original):
                self.pending.pop(index, None)
            else:
                self.pending[index] = _holding(original) if self.on_every_core else weakref.ref(tensor)
        if not self.pending:
            self._pack_computed()

    def _pack_computed(self) -> None:
        if self._may_run_graphs() and (indices := [index for index in self._clones if index not in self.pending]):
            self._packs += self._pack({index: self._clones.pop(index) for index in indices})

    @property
    def is_unread(self) -> bool:
        return self.values is None and not self.is_lost

    def wait_for_dispatch(self) -> None:
        """Raises the device's error, if it has one."""
        for device in self._devices:
            xla_tensors.wait_for_dispatch(device)

    def is_filled(self) -> bool:
        """Whether the device has accepted the graphs of the computed values. It does not wait for the device's lock."""
        return all(map(xla_tensors.is_filled, self._sources))

    def has_all_inputs(self) -> bool:
        """Wait for the device's lock, and return False if a graph has failed that the values depend on."""
        self.wait_for_dispatch()
        lazy = [*self._clones.values(), *(pack for _, pack in self._packs)] if self._has_other_inputs else []
        return self.is_filled() and xla_tensors.has_all_inputs(lazy)

    def may_be_read_alone(self) -> bool:
        """Whether ``read`` needs nothing of any other core."""
        return not self.pending

    def compute(self) -> None:
        """Start the graph that a read of the pending values would."""
        with self._computing:
            self._run([self._clones[index] for index in self.pending])
            self.pending = {}

    def stop_borrowing(self) -> None:
        """Make the values that are not pending independent of the script's buffers."""
        with self._computing:
            self._pack_computed()
            self._run([pack for _, pack in self._packs])
            if computed := {index: clone for index, clone in self._clones.items() if index not in self.pending}:
                self._on_host |= self._to_host(computed)
                self._clones = {index: clone for index, clone in self._clones.items() if index in self.pending}
                self._sources = []

    def _run(self, tensors: list[Tensor]) -> None:
        if tensors := [tensor for tensor in tensors if not xla_tensors.is_computed(tensor)]:
            xla_tensors.compute(tensors)
            self._sources, self._has_other_inputs = tensors, bool(self.pending)

    def read(self) -> None:
        """Wait for the values. It runs no graph that the other cores will not run too, and none with a collective."""
        with self._computing:
            self.stop_borrowing()
            packs, found = list(self._packs), dict(self._on_host)
        if not self.is_filled():
            self.wait_for_dispatch()
        if not self.is_filled():
            raise RuntimeError("The graph that copies the logged values has failed.")
        for (indices, _), pack in zip(
            packs, xla_tensors.read([one for _, one in packs], is_deferred=True), strict=True
        ):
            found.update(zip(indices, self._unpack(pack), strict=True))
        if not self.is_lost:
            self.values = [found.get(index) for index in range(self._size)]

    def release(self) -> None:
        """Let go of the device. What has not been read by now is lost."""
        self.is_lost = self.values is None
        self._clones, self._packs, self._sources, self.pending = {}, [], [], {}

    def drop_pending(self) -> None:
        self._clones = {index: clone for index, clone in self._clones.items() if index not in self.pending}
        self.pending = {}

    # Across a sync

    def is_among(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a sync of these tensors alone computes every pending value."""
        ids = {xla_tensors.tensor_id(tensor) for tensor in tensors if xla.holds(tensor)}
        return sum(xla_tensors.tensor_id(one) in ids for one in self._unchanged().values()) == len(self.pending)

    def before_sync(self) -> None:
        """Leave the pending values to their originals where those are unchanged, and else to the clones."""
        with self._computing:
            self.stop_borrowing()
            self._in_sync = self._unchanged()
            for index in self._in_sync if self.on_every_core else self.pending:
                self._clones.pop(index, None)
            self.pending = dict.fromkeys(self.pending, lambda: None)

    def after_sync(self) -> None:
        """Clone the originals anew. A value is still pending if the sync has failed, or was for other tensors."""
        with self._computing:  # another thread would take it for readable before it is whole again
            originals, self._in_sync = self._in_sync, {}
            self._has_other_inputs = False
            for index in self.pending.keys() - originals.keys():
                if index not in self._clones or xla_tensors.is_computed(self._clones[index]):
                    del self.pending[index]
            self._sources += [clone for index, clone in self._clones.items() if index not in self.pending]
            self._take(originals)

    def _unchanged(self) -> dict[int, Tensor]:
        alive = {index: xla_tensors.unwrapped(one) for index, get in self.pending.items() if (one := get()) is not None}
        return {index: tensor for index, tensor in alive.items() if xla_tensors.are_same(tensor, self._clones[index])}

    # What a subclass may do otherwise

    def _may_run_graphs(self) -> bool:
        """Whether to copy on the device. A graph under SPMD spans all hosts, and one of them may log alone."""
        return self.on_every_core and not xla.is_spmd_on_several_hosts()

    def _clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def _pack(self, clones: dict[int, Tensor]) -> list[tuple[list[int], Tensor]]:
        """Stack the values that are alike, since few buffers are quicker to make and to read than many."""
        alike = collections.defaultdict(list)
        for index, clone in clones.items():
            alike[xla_tensors.kind(clone)].append(index)
        return [(indices, torch.stack([clones[index] for index in indices])) for indices in alike.values()]

    def _unpack(self, pack: Tensor) -> Iterable[Any]:
        return pack.unbind()

    def _to_host(self, clones: dict[int, Tensor]) -> dict[int, Any]:
        # To read a clone that still borrows its buffer would run a graph.
        buffers = [one if xla_tensors.is_computed(one) else xla_tensors.inputs([one])[0] for one in clones.values()]
        read = xla_tensors.read(buffers, is_deferred=True)
        return {index: value.to(clones[index].dtype) for index, value in zip(clones, read, strict=True)}


def _holding(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def computed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the same values with none pending. It starts the graph that a read would, and does not wait for it."""
    values = [tensor if xla_tensors.is_computed(tensor) else tensor.detach().clone() for tensor in tensors]
    xla_tensors.compute([value for value in values if not xla_tensors.is_computed(value)])
    return values
