"""One core's collectives, which run when their graph runs.

Guaranteed: a core's collectives run in the order of the calls. After one has failed, none waits any more, and the error
is raised in the core's own thread: at its next sync, read or collective, or as it leaves. Until then, what the failed
graphs computed is NaN or zero.
"""

import collections
import math
import os
import sys
import threading
from typing import Any

import torch
from torch import Tensor

from lightning_wandb_xla.testing.emulator import host_call, progress, xla_events
from lightning_wandb_xla.testing.emulator import messages as diagnosis
from lightning_wandb_xla.testing.emulator.collectives import Collective, CollectiveError
from lightning_wandb_xla.testing.emulator.network import Absent, Farewell, Network
from lightning_wandb_xla.util import frames, xla

_TOKEN: host_call.Spec = ((), torch.int32)


class Core:
    def __init__(self, device: int, ordinal: int, world: int, network: Network, lazy: bool) -> None:
        """Set up the calling thread's core."""
        self._device, self._ordinal, self._world, self._network, self._lazy = device, ordinal, world, network, lazy
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._calls: list[diagnosis.Arrival] = []
        self._counts: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._counter = progress.Counter(ordinal)
        self._synced = 0  # So many of the calls came before the last sync.
        self._token: Tensor | None = None
        self._parting: str | None = None
        self._error: str | None = None
        self._failed = 0  # One more than the index of the last call that failed.
        self._reported = 0  # So many of the calls came before the error was last raised.

    def call(self, name: str, tensors: list[Tensor], **settings: Any) -> list[Tensor]:
        self.raise_error()
        collective = Collective.of(name, tensors, self._ordinal, self._world, **settings)
        # Autograd's thread may have no line of the user's, but then the core's own thread is in backward().
        line = diagnosis.users_line(sys._getframe(), frames.innermost_of(self._thread))
        number, reached = self._counts[collective.members], self._counter.now(progress.is_ending_an_epoch())
        self._calls.append(diagnosis.Arrival(self._ordinal, collective, line, number, reached))
        self._counts[collective.members] += 1
        index = len(self._calls) - 1
        if not self._lazy:
            results = self._run(index, [tensor.detach() for tensor in xla.native()._xla_get_cpu_tensors(tensors)])
            self.raise_error()
            return [result.to(tensors[0].device) for result in results]
        # As in torch-xla, each collective depends on the one before it, back to the last sync.
        inputs = [*tensors, *([] if self._token is None else [self._token])]
        outputs = [*collective.outputs(), _TOKEN]
        *results, self._token = host_call.call(repr(collective), self._run_in_graph, index, inputs, outputs)
        return results

    def begin_chain(self) -> None:
        """Have the next collective depend on no earlier one."""
        self._token = None

    def before_sync(self) -> None:
        self._token = None  # A sync computes every tensor that is alive, and a TPU skips a collective that is unused.
        self.raise_error()
        self._synced = len(self._calls)

    def raise_error(self) -> None:
        """Raise a collective's error, once: clean-up code can then still read what was computed before it."""
        if self._failed > self._reported and (threading.get_ident() == self._thread or xla_events.in_backward()):
            self._reported, self._token = len(self._calls), None
            raise CollectiveError(self._error)

    def leave(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return
        xla_events.wait_for(self._device)  # The other cores need what this one has already started.
        self._counter.stop()
        returned = Farewell("returned", is_healthy=True, progress=self._counter.now(is_past_its_loop=True))
        self._network.close(returned if error is None else Farewell(f"raised {error!r}"))
        if error is None:
            self.raise_error()
        self._error = self._error or f"Core {self._ordinal} ran a collective after its function had ended."

    def _run_in_graph(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        return [*self._run(index, inputs), torch.zeros((), dtype=_TOKEN[1])]

    def _run(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        """Run one collective. It raises nothing, since XLA's thread could not pass that on."""
        arrival = self._calls[index]
        if self._error is None:
            # Before the sync only a read can have started the graph, and the core is still in that read.
            is_read = self._lazy and index >= self._synced
            read = diagnosis.users_line(frames.innermost_of(self._thread)) if is_read else None
            arrival = self._calls[index] = arrival.again(read)
            try:
                return self._meet(index, inputs[: len(arrival.collective.inputs)])
            except Absent as absent:
                self._fail(diagnosis.abandoned(arrival, absent), is_own=not absent.farewell.failed)
            except CollectiveError as error:
                self._fail(str(error))
            except Exception as error:
                self._fail(f"The emulator could not run {arrival} on core {self._ordinal}: {error!r}")
        self._failed = max(self._failed, index + 1)
        return [
            torch.full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu")
            for shape, dtype in arrival.collective.outputs()
        ]

    def _meet(self, index: int, inputs: list[Tensor]) -> list[Tensor]:
        arrival = self._calls[index]
        collective = arrival.collective
        messages = self._network.exchange(collective.members, (arrival, [_as_bytes(tensor) for tensor in inputs]))
        arrivals = [theirs for theirs, _ in messages]
        if message := diagnosis.mismatch(arrivals):
            raise CollectiveError(message)
        self._calls[index] = arrival.having_met(arrivals)
        self._parting = diagnosis.parting(arrivals) or self._parting
        return [
            collective.result(self._ordinal, [_from_bytes(payload[i], like) for _, payload in messages])
            for i, like in enumerate(inputs)
        ]

    def _fail(self, message: str, is_own: bool = True) -> None:
        self._error = f"{message}\n{self._parting}" if is_own and self._parting else message
        self._network.close(Farewell(self._error, failed=True))


def _as_bytes(tensor: Tensor) -> bytes:
    return tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _from_bytes(data: bytes, like: Tensor) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=like.dtype).view(like.shape) if data else like
