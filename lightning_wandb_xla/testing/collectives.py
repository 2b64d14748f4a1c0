"""The emulator's one collective, done on the host over Unix sockets.

Guaranteed: a collective that the cores disagree on, or that one of them never joins, raises on all of them. Not
guaranteed: anything about speed, or about when it runs. A TPU runs it inside the next graph; here it runs at once.
"""

import contextlib
import functools
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

_REDUCERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


class CollectiveError(RuntimeError):
    """A collective was mismatched or abandoned. On a TPU this would most likely have been a hang."""


class Network:
    """One core's connections. Ordinal 0 is the hub."""

    def __init__(self, address: str, ordinal: int, world: int, timeout: float) -> None:
        self._ordinal, self._world, self._timeout = ordinal, world, timeout
        self._peers: dict[int, Connection] = {}
        with socket.socket(socket.AF_UNIX) as endpoint:
            try:
                self._accept(endpoint, address) if ordinal == 0 else self._dial(endpoint, address)
            except TimeoutError:
                raise CollectiveError(f"Not all {world} cores had started after {timeout:g} s.") from None

    def _accept(self, endpoint: socket.socket, address: str) -> None:
        endpoint.bind(address)
        endpoint.listen(self._world)
        endpoint.settimeout(self._timeout)
        while len(self._peers) < self._world - 1:
            peer = Connection(endpoint.accept()[0].detach())
            self._peers[peer.recv()] = peer

    def _dial(self, endpoint: socket.socket, address: str) -> None:
        deadline = time.monotonic() + self._timeout
        while endpoint.connect_ex(address):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.01)
        self._peers[0] = Connection(endpoint.detach())
        self._peers[0].send(self._ordinal)

    def all_reduce(self, kind: str, tensors: list[Tensor], groups: Sequence[Sequence[int]] | None) -> list[Tensor]:
        """For tensors on the host."""
        call = (kind, [(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
        payload = [tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors]
        calls, payloads = zip(*self._all_gather((call, payload)), strict=True)
        if odd := [ordinal for ordinal, other in enumerate(calls) if other != calls[0]]:
            raise CollectiveError(f"Mismatched collective: core 0 is in {calls[0]}, core {odd[0]} in {calls[odd[0]]}.")
        members = next(group for group in groups or [range(self._world)] if self._ordinal in group)

        def reduced(i: int, like: Tensor) -> Tensor:
            parts = (torch.frombuffer(bytearray(payloads[member][i]), dtype=like.dtype) for member in members)
            return functools.reduce(_REDUCERS[kind], parts).view(like.shape)

        return [reduced(i, tensor) if tensor.numel() else tensor for i, tensor in enumerate(tensors)]

    def _all_gather(self, value: Any) -> list[Any]:
        if self._ordinal:
            self._send(value)
            return self._receive(0, self._timeout + 5)  # the hub gives up first, since it knows who is missing
        everything = [value, *(self._receive(peer, self._timeout) for peer in range(1, self._world))]
        self._send(everything)
        return everything

    def _send(self, message: Any) -> None:
        data = pickle.dumps(message)
        for peer in self._peers.values():
            with contextlib.suppress(OSError):  # the next receive says why
                peer.send_bytes(data)

    def _receive(self, ordinal: int, timeout: float) -> Any:
        try:
            if not self._peers[ordinal].poll(timeout):
                raise CollectiveError(f"Abandoned collective: core {ordinal} had not joined it after {timeout:g} s.")
            message = pickle.loads(self._peers[ordinal].recv_bytes())
        except (EOFError, OSError):
            raise CollectiveError(f"Abandoned collective: the process of core {ordinal} died.") from None
        if isinstance(message, CollectiveError):
            raise message
        return message

    def close(self, error: BaseException | None) -> None:
        """Whoever waits for this core from now on is told why it will not come."""
        how = "returned" if error is None else f"raised {error!r}"
        known = isinstance(error, CollectiveError)
        self._send(error if known else CollectiveError(f"Abandoned collective: core {self._ordinal} {how}."))
        for peer in self._peers.values():
            peer.close()
