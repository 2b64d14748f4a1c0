"""Keeps the values that XLA tensors have now, whatever happens to the tensors afterwards.

XLA is lazy, so a clone costs nothing yet and never changes. But it is not safe yet either:

- The clone of a computed tensor *borrows* that tensor's buffer, which the next sync may reuse for something else. So
  such clones are packed into one tensor, which a small graph of its own computes before that sync.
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
        self._devices = {tensor.device for tensor in tensors}
        # Each value is in one of these four.
        self._clones: dict[int, Tensor] = {}
        self._in_sync: dict[int, Tensor] = {}
        self._packs: dict[Tensor, list[int]] = {}
        self._on_host: dict[int, object] = dict.fromkeys(range(len(tensors)))
        #: Computed tensors that the values come from. Any other input can be looked at only under the device's lock.
        self._sources: list[Tensor] = []
        self._has_other_inputs = False
        self._computing = threads.new_lock()
        self._take(dict(enumerate(tensors)))

    def _take(self, tensors: dict[int, Tensor]) -> None:
        """Clone the tensors, and do all else that needs no lock: the device may be idle when we next hold that."""
        for index, tensor in tensors.items():
            original = api.unwrapped(tensor)
            self._clones[index] = self._clone(original)
            is_computed = api.is_computed(original)
            if is_computed:
                self._sources.append(original)
            self._has_other_inputs |= not is_computed
            if is_computed or api.borrows_a_buffer(original):
                self.pending.pop(index, None)
            else:
                self.pending[index] = _holding(original) if self.on_every_rank else weakref.ref(tensor)
        if not self.pending:
            self._pack_computed()

    def _pack_computed(self) -> None:
        computed = self._computed_clones()
        if computed and self._may_run_graphs():
            self._packs |= self._pack(computed)
            self._forget_clones(computed)

    def _computed_clones(self) -> dict[int, Tensor]:
        return {index: clone for index, clone in self._clones.items() if index not in self.pending}

    def _forget_clones(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._clones.pop(index, None)

    @property
    def is_unread(self) -> bool:
        return self.values is None and not self.is_lost

    def wait_for_dispatch(self) -> None:
        """Raises the device's error, if it has one."""
        for device in self._devices:
            api.wait_for_dispatch(device)

    def is_filled(self) -> bool:
        """Whether the device has accepted the graphs of the computed values. It does not wait for the device's lock."""
        return all(map(api.is_filled, self._sources))

    def has_all_inputs(self) -> bool:
        """Wait for the device's lock, and return False if a graph has failed that the values depend on."""
        self.wait_for_dispatch()
        lazy = [*self._clones.values(), *self._packs] if self._has_other_inputs else []
        return self.is_filled() and api.has_all_inputs(lazy)

    def may_be_read_alone(self) -> bool:
        """Whether ``read`` needs nothing of any other rank."""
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
            self._run(list(self._packs))
            computed = self._computed_clones()
            if computed:
                self._on_host |= self._to_host(computed)
                self._forget_clones(computed)
                self._sources = []

    def _run(self, tensors: list[Tensor]) -> None:
        tensors = list(filter(api.is_pending, tensors))
        if tensors:
            api.compute(tensors)
            self._sources = tensors
            self._has_other_inputs = bool(self.pending)

    def read(self) -> None:
        """Wait for the values. It runs no graph that the other ranks will not run too, and none with a collective."""
        with self._computing:
            self.stop_borrowing()
            packs = dict(self._packs)
            found = dict(self._on_host)
        if not self.is_filled():
            self.wait_for_dispatch()
        if not self.is_filled():
            raise RuntimeError("The graph that copies the logged values has failed.")
        on_host = api.read(list(packs), is_deferred=True)
        for indices, pack in zip(packs.values(), on_host, strict=True):
            found.update(zip(indices, self._unpack(pack), strict=True))
        if not self.is_lost:
            self.values = list(found.values())

    def release(self) -> None:
        """Let go of the device. What has not been read by now is lost."""
        self.is_lost = self.values is None
        self._clones = {}
        self._packs = {}
        self._sources = []
        self.pending = {}

    def drop_pending(self) -> None:
        self._forget_clones(self.pending)
        self.pending = {}

    # Across a sync

    def is_among(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a sync of these tensors alone computes every pending value."""
        ids = set(map(api.tensor_id, filter(api.is_on_xla, tensors)))
        return sum(api.tensor_id(one) in ids for one in self._unchanged().values()) == len(self.pending)

    def before_sync(self) -> None:
        """Leave the pending values to their originals where those are unchanged, and else to the clones."""
        with self._computing:
            self.stop_borrowing()
            self._in_sync = self._unchanged()
            self._forget_clones(self._in_sync)
            if not self.on_every_rank:
                self._forget_clones(self.pending)
            self.pending = dict.fromkeys(self.pending, lambda: None)

    def after_sync(self) -> None:
        """Clone the originals anew. A value is still pending if the sync has failed, or was for other tensors."""
        with self._computing:  # another thread would take it for readable before it is whole again
            originals = self._in_sync
            self._in_sync = {}
            self._has_other_inputs = False
            for index in self.pending.keys() - originals.keys():
                if index not in self._clones or api.is_computed(self._clones[index]):
                    del self.pending[index]
            self._sources += self._computed_clones().values()
            self._take(originals)

    def _unchanged(self) -> dict[int, Tensor]:
        """Return the originals of the pending values, where those are alive and still the same computation."""
        unchanged = {}
        for index, get_original in self.pending.items():
            original = get_original()
            if original is not None:
                original = api.unwrapped(original)
                if api.are_same(original, self._clones[index]):
                    unchanged[index] = original
        return unchanged

    # What a subclass may do otherwise

    def _may_run_graphs(self) -> bool:
        """Whether to copy on the device. A graph under SPMD spans all hosts, and one of them may log alone."""
        return self.on_every_rank and not api.is_spmd_on_several_hosts()

    def _clone(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def _pack(self, clones: dict[int, Tensor]) -> dict[Tensor, list[int]]:
        """Stack the values that are alike, since few buffers are quicker to make and to read than many."""
        alike = collections.defaultdict(list)
        for index, clone in clones.items():
            alike[api.kind(clone)].append(index)
        return {torch.stack([clones[index] for index in indices]): indices for indices in alike.values()}

    def _unpack(self, pack: Tensor) -> Iterable[object]:
        return pack.unbind()

    def _to_host(self, clones: dict[int, Tensor]) -> dict[int, object]:
        read = api.read(list(map(_buffer_of, clones.values())), is_deferred=True)
        return {index: value.to(clones[index].dtype) for index, value in zip(clones, read, strict=True)}


def _holding(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def _buffer_of(clone: Tensor) -> Tensor:
    """Return the tensor to read. To read a clone that still borrows its buffer would run a graph."""
    return clone if api.is_computed(clone) else api.inputs([clone])[0]
