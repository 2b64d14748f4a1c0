"""Keeps the values that XLA tensors have now, whatever happens to the tensors afterwards.

XLA is lazy, so a clone costs nothing yet and never changes. But it is not safe yet either:

- The clone of a computed tensor *borrows* that tensor's buffer, which the next sync may reuse for something else. So it
  is copied first, in a small graph of its own.
- The clone of a *pending* tensor would be one more output of the next sync's graph, which XLA would compile again. So
  if the original is provably the same computation still, the sync computes that, and we clone it anew afterwards.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_wandb_xla.upstream import xla, xla_tensors


class Snapshot:
    """Some XLA tensors as they were when it was made.

    With ``on_every_core=False`` the caller may be the only core that makes it. It then runs no graph and keeps nothing
    alive across a sync, so a pending value is None if the script has dropped or changed the tensor by then.
    """

    #: Whether what is read is the result of a graph.
    is_summary = False

    def __init__(self, tensors: Sequence[Tensor], on_every_core: bool = True) -> None:
        self.on_every_core = on_every_core
        #: On the host, once all have been read.
        self.values: list[Any] | None = None if tensors else []
        #: Whether the values can never be read.
        self.is_lost = False
        #: For the index of each pending tensor, a call that gives the original.
        self.pending: dict[int, Callable[[], Tensor | None]] = {}
        self._devices, self._size = {tensor.device for tensor in tensors}, len(tensors)
        self._clones: dict[int, Tensor] = {}
        self._in_sync: dict[int, Tensor] = {}
        self._on_host: dict[int, Any] = {}
        for index, tensor in enumerate(tensors):
            self._take(index, tensor)

    def _take(self, index: int, tensor: Tensor) -> None:
        original = xla_tensors.unwrapped(tensor)
        # In eager mode a clone is a copy at once, and a summary is computed before anything can change.
        self._clones[index] = original if self.is_summary and xla_tensors.is_eager() else original.clone()
        if xla_tensors.is_computed(original):
            self.pending.pop(index, None)
        else:
            self.pending[index] = (lambda: original) if self.on_every_core else weakref.ref(tensor)

    @property
    def is_unread(self) -> bool:
        return self.values is None and not self.is_lost

    def wait_for_dispatch(self) -> None:
        """Raises the device's error, if it has one."""
        for device in self._devices:
            xla_tensors.wait_for_dispatch(device)

    def is_filled(self) -> bool:
        """Whether the device has accepted each graph that the values depend on."""
        return all(map(xla_tensors.is_filled, xla_tensors.inputs(list(self._clones.values()))))

    def may_be_read_alone(self) -> bool:
        """Whether ``read`` needs nothing of any other core."""
        return not self.pending

    def compute(self) -> None:
        """Give each value a buffer of its own, pending or not. It does not wait for the result."""
        _compute(list(self._clones.values()))
        self.pending = {}

    def stop_borrowing(self) -> None:
        """Under SPMD a graph spans all hosts, and a script may log a computed tensor on one of them alone."""
        computed = {index: clone for index, clone in self._clones.items() if index not in self.pending}
        if self.on_every_core and not xla.is_spmd_on_several_hosts():
            _compute(list(computed.values()))
        else:
            self._on_host |= self._to_host(computed)
            self._clones = {index: clone for index, clone in self._clones.items() if index not in computed}

    def read(self) -> None:
        """Wait for the values. It runs no graph, so one core may do it alone, and from any thread."""
        found = self._to_host(dict(self._clones)) | self._on_host
        if not self.is_lost:
            self.values = [found.get(index) for index in range(self._size)]

    def _to_host(self, clones: dict[int, Tensor]) -> dict[int, Any]:
        # To read a clone that still borrows its buffer would run a graph.
        buffers = [one if xla_tensors.is_computed(one) else xla_tensors.inputs([one])[0] for one in clones.values()]
        read = xla_tensors.read(buffers, is_deferred=True)
        return {index: value.to(clones[index].dtype) for index, value in zip(clones, read, strict=True)}

    def release(self) -> None:
        """Let go of the device. What has not been read by now is lost."""
        self.is_lost = self.values is None
        self._clones, self.pending = {}, {}

    def drop_pending(self) -> None:
        self._clones = {index: clone for index, clone in self._clones.items() if index not in self.pending}
        self.pending = {}

    # Across a sync

    def is_among(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a sync of these tensors alone computes every pending value."""
        ids = {xla_tensors.tensor_id(tensor) for tensor in tensors if xla.holds(tensor)}
        originals = self._originals()
        is_covered = all(xla_tensors.tensor_id(original) in ids for original in originals.values())
        return is_covered and self._are_unchanged(originals)

    def before_sync(self) -> None:
        """Leave the pending values to their originals where those are the same, and else to the clones."""
        self.stop_borrowing()
        originals = self._originals()
        if self._are_unchanged(originals):
            self._in_sync = originals
        elif not self.on_every_core:  # one tensor that has changed need not cost the others
            self._in_sync = {index: one for index, one in originals.items() if self._are_unchanged({index: one})}
        for index in self._in_sync if self.on_every_core else self.pending:
            self._clones.pop(index, None)
        self.pending = dict.fromkeys(self.pending, lambda: None)

    def after_sync(self) -> None:
        """A value is still pending if the sync has failed, or was for other tensors."""
        originals, self._in_sync = self._in_sync, {}
        for index in list(self.pending):
            if index in originals:
                self._take(index, originals[index])
            elif index not in self._clones or xla_tensors.is_computed(self._clones[index]):
                del self.pending[index]

    def _originals(self) -> dict[int, Tensor]:
        return {i: xla_tensors.unwrapped(tensor) for i, get in self.pending.items() if (tensor := get()) is not None}

    def _are_unchanged(self, originals: dict[int, Tensor]) -> bool:
        distinct = {xla_tensors.tensor_id(tensor): index for index, tensor in originals.items()}.values()
        if not distinct or len(self._devices) > 1 or any(map(xla_tensors.is_computed, originals.values())):
            return False
        self.wait_for_dispatch()  # the comparison would wait with the GIL held
        return xla_tensors.are_same([originals[i] for i in distinct], [self._clones[i] for i in distinct])


def _compute(clones: list[Tensor]) -> None:
    xla_tensors.compute([clone for clone in clones if not xla_tensors.is_computed(clone)])


def computed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same values, with none pending. It starts the graph that a read would, and does not wait for it."""
    values = [tensor if xla_tensors.is_computed(tensor) else tensor.detach().clone() for tensor in tensors]
    _compute(values)
    return values
