"""One rank's collectives, which run when their graph runs, and the patches that tell it of syncs and reads.

Guaranteed: a rank's collectives run in the order of the calls. After one has failed, none waits any more, and the error
is raised in the rank's own thread: at its next sync, read or collective, or as it leaves. Until then, what the failed
graphs computed is NaN or zero.
"""

import collections
import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_wandb_xla import loop
from lightning_wandb_xla.testing.emulator import collectives, host_call, messages
from lightning_wandb_xla.testing.emulator.collectives import Collective, CollectiveError
from lightning_wandb_xla.testing.emulator.machine import Machine
from lightning_wandb_xla.testing.emulator.messages import CollectiveCall
from lightning_wandb_xla.testing.emulator.network import ExitNotice, Network, PeerGone
from lightning_wandb_xla.testing.emulator.progress import ProgressCounter
from lightning_wandb_xla.util import frames, threads
from lightning_wandb_xla.util.patch import Patches
from lightning_wandb_xla.util.torch import replace_kernels
from lightning_wandb_xla.util.xla import native

_TOKEN: host_call.Spec = ((), torch.int32)
#: By the index of the device.
_ranks: dict[int, "EmulatedRank"] = {}
_lock = threads.new_lock()
patches = Patches()


class EmulatedRank:
    def __init__(self, address: str, global_rank: int, tpu: Machine) -> None:
        """Make the calling thread's device a rank, once all the others have come."""
        self.global_rank, self._world_size = global_rank, tpu.world_size
        self._network = Network(address, global_rank, tpu.world_size, tpu.timeout)
        self._device, self._pid, self._thread = host_call.device_index(), os.getpid(), threading.get_ident()
        self._calls: list[CollectiveCall] = []
        self._counts: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._counter = ProgressCounter(global_rank)
        #: As in torch-xla, each collective depends on the one before it, back to the last sync. This holds its token.
        self._token: list[Tensor] = []
        self._differing_lines = self._error = ""
        #: So many of the calls came before the last sync, up to the last that failed, and before the error was raised.
        self._synced = self._failed = self._reported = 0
        _ranks[self._device] = self
        loop.listen(self._counter)

    def call(self, name: str, tensors: list[Tensor], **settings: Any) -> list[Tensor]:
        self.raise_error()
        collective = Collective.of(name, tensors, self.global_rank, self._world_size, **settings)
        # Autograd's thread may have no line of the user's, but then the rank's own thread is in backward().
        line = messages.users_line(sys._getframe(), frames.innermost_of(self._thread))
        index, progress = len(self._calls), self._counter.now()
        self._calls.append(
            CollectiveCall(self.global_rank, collective, line, self._counts[collective.members], progress)
        )
        self._counts[collective.members] += 1
        inputs, outputs = [*tensors, *self._token], [*collective.outputs(), _TOKEN]
        results = host_call.call(repr(collective), self._run, index, inputs, outputs)
        self._token = [results.pop()]
        return results

    def begin_chain(self) -> None:
        """Have the next collective depend on no earlier one."""
        self._token = []

    def before_sync(self) -> None:
        self.begin_chain()  # a sync computes every tensor that is alive, and a TPU skips a collective that is unused
        self.raise_error()
        self._synced = len(self._calls)

    def raise_error(self) -> None:
        """Raise a collective's error, once: clean-up code can then still read what was computed before it."""
        is_in_backward = torch._C._current_graph_task_id() != -1
        if self._failed > self._reported and (threading.get_ident() == self._thread or is_in_backward):
            self._reported = len(self._calls)
            self.begin_chain()
            raise CollectiveError(self._error)

    def leave(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return
        # The other ranks need what this one has already started.
        native()._xla_wait_device_ops(native()._xla_real_devices([f"xla:{self._device}"]))
        loop.forget(self._counter)
        if error is None:
            self._network.close(ExitNotice("returned", is_healthy=True, progress=self._counter.now(has_returned=True)))
            self.raise_error()
        else:
            self._network.close(ExitNotice(f"raised {error!r}"))
        self._error = self._error or f"Core {self.global_rank} ran a collective after its function had ended."

    def _run(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        """Run one collective, and return its results and a token. XLA's thread could not pass an exception on."""
        call = self._calls[index]
        if not self._error:
            # Before the sync only a read can have started the graph, and the rank is still in that read.
            read = messages.users_line(frames.innermost_of(self._thread)) if index >= self._synced else None
            call = call._replace(runs=call.runs + 1, read=read)
            try:
                self._calls[index], results = self._meet(call, inputs[: len(call.collective.inputs)])
                return [*results, torch.zeros((), device="cpu")]
            except PeerGone as gone:
                if gone.notice.failed:
                    self._differing_lines = ""  # that rank's message has them
                self._fail(messages.abandoned(call, gone))
            except CollectiveError as error:
                self._fail(str(error))
            except Exception as error:
                self._fail(f"The emulator could not run {call} on core {self.global_rank}: {error!r}")
        self._failed = max(self._failed, index + 1)
        return [
            torch.full(shape, math.nan if dtype.is_floating_point else 0, device="cpu")
            for shape, dtype in [*call.collective.outputs(), _TOKEN]
        ]

    def _meet(self, call: CollectiveCall, inputs: list[Tensor]) -> tuple[CollectiveCall, list[Tensor]]:
        answers = self._network.exchange(call.collective.members, (call, list(map(host_call.as_bytes, inputs))))
        calls = [theirs for theirs, _ in answers]
        messages.require_match(calls)
        self._differing_lines = messages.differing_lines(calls) or self._differing_lines
        if call.read and any(other.read != call.read for other in calls):
            call = call._replace(lone_read=call.read)  # it does harm only once this rank repeats the collective
        return call, [
            call.collective.result(
                self.global_rank, [host_call.as_tensor((like.shape, like.dtype), data[i]) for _, data in answers]
            )
            for i, like in enumerate(inputs)
        ]

    def _fail(self, message: str) -> None:
        self._error = message + self._differing_lines
        self._network.close(ExitNotice(self._error, failed=True))


def take_over_collectives() -> None:
    """Send this worker's collectives to its ranks, and tell them of each sync and read.

    To replace the methods of ``Tensor`` that read would break code that compares them, as lazy modules do. The
    dispatcher's autograd key is the one place that XLA tensors alone pass, and from which we can go on without the GIL.
    """
    collectives.substitute(_call)
    patches.apply()
    replace_kernels(
        "aten",
        "AutogradXLA",
        _to_copy=functools.partial(_read, "_to_copy"),
        _local_scalar_dense=functools.partial(_read, "_local_scalar_dense"),
    )


def read_in_turn() -> None:
    """Make the first ``item`` under a lock. torch-xla counts it in a table with none, and can segfault."""
    from torch_xla.debug import metrics

    with _lock:
        torch.tensor(2.0, device="cpu").to("xla").item()
        metrics.clear_all()  # the entry stays, and the script does not see our read in its counts


def _call(name: str, tensors: list[Tensor], **settings: object) -> list[Tensor]:
    if not tensors:
        return []
    devices = {tensor.device for tensor in tensors}
    device, *others = devices
    if others or device.type != "xla" or device.index not in _ranks:
        raise ValueError(f"{name} needs tensors on the core's XLA device, and got {sorted(map(str, devices))}.")
    return _ranks[device.index].call(name, tensors, **settings)


def _tell(device: int, event: Callable[[EmulatedRank], None]) -> None:
    if device in _ranks:
        event(_ranks[device])


@patches.wrap("torch_xla", ":_XLAC._xla_step_marker", why="A sync runs the collectives, and has no hook.")
def _sync(original: Callable[..., None], device: str, *args: object, **kwargs: object) -> None:
    _tell(host_call.device_index(device), EmulatedRank.before_sync)
    original(device, *args, **kwargs)


@patches.wrap("torch_xla", ":_XLAC._set_all_reduce_token", why="To drop the token ends a chain of collectives.")
def _set_token(original: Callable[[str, object], None], device: str, token: object) -> None:
    if token is None:
        _tell(host_call.device_index(device), EmulatedRank.begin_chain)
    original(device, token)


@patches.wrap("torch_xla", ":_XLAC._xla_get_cpu_tensors", why="A read must not return a failed collective's result.")
def _read_many(original: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
    results = original(tensors)
    for tensor in tensors:
        _tell(tensor.device.index, EmulatedRank.raise_error)
    return results


def _read(name: str, tensor: Tensor, **kwargs: object) -> object:
    """Stand in for the kernel behind ``item``, ``cpu``, ``tolist``, ``print`` and their like."""
    result = getattr(torch.ops.aten, name).default._op_dk(torch._C.DispatchKey.Autograd, tensor, **kwargs)
    if not getattr(result, "is_xla", False):
        _tell(tensor.device.index, EmulatedRank.raise_error)
    return result
