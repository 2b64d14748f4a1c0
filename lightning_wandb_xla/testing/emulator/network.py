"""One core's Unix sockets, one to each other core.

Guaranteed: messages between two cores keep their order, every wait has a deadline, and a core that has left or died is
noticed at once. No core is a hub, so a group goes on whatever the cores outside it do.
"""

import contextlib
import dataclasses
import os
import pickle
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

from lightning_wandb_xla.testing.emulator.collectives import CollectiveError
from lightning_wandb_xla.testing.emulator.progress import Progress

_NUMBER = struct.Struct("Q")
_FAREWELL_TIMEOUT = 1.0


@dataclasses.dataclass(frozen=True)
class Farewell:
    """A core's last message. ``how`` follows "core 2", and is a whole error message if a collective failed there."""

    how: str
    failed: bool = False
    #: Nothing went wrong on that core, so the fault is in who calls or runs the collective.
    is_healthy: bool = False
    progress: Progress | None = None


class Absent(Exception):
    """A core will not answer."""

    def __init__(self, ordinal: int, farewell: Farewell) -> None:
        super().__init__(ordinal, farewell)
        self.ordinal, self.farewell = ordinal, farewell


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket, self._unsent, self._unread, self._ended = connection, bytearray(), bytearray(), False

    def queue(self, data: bytes) -> None:
        self._unsent += _NUMBER.pack(len(data))
        self._unsent += data

    @property
    def sending(self) -> bool:
        return bool(self._unsent)

    def send(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # The other side has gone, and receive() says why.
            self._unsent.clear()

    def receive(self) -> Any:
        """The next message, or None if it has not come yet."""
        try:
            while data := self._socket.recv(1 << 18):
                self._unread += data
            self._ended = True
        except BlockingIOError:
            pass
        except OSError:
            self._ended = True
        start = _NUMBER.size
        if len(self._unread) >= start and len(self._unread) >= (end := start + _NUMBER.unpack_from(self._unread)[0]):
            message = pickle.loads(self._unread[start:end])
            del self._unread[:end]
            return message
        return Farewell("has gone: its process has ended") if self._ended else None

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A forked DataLoader worker may hold the descriptor too.
        self._socket.close()


class Network:
    def __init__(self, address: str, ordinal: int, world: int, timeout: float) -> None:
        """Connect to every other core. Their sockets' paths begin with the address."""
        self._ordinal, self._timeout = ordinal, timeout
        self._peers: dict[int, _Peer] = {}
        deadline = time.monotonic() + timeout
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{address}-{ordinal}")
            listener.listen(world)
            listener.settimeout(timeout)
            try:
                for other in range(ordinal):
                    self._peers[other] = _Peer(self._dial(f"{address}-{other}", deadline))
                while len(self._peers) < world - 1:
                    connection = listener.accept()[0]
                    (other,) = _NUMBER.unpack(connection.recv(_NUMBER.size, socket.MSG_WAITALL))
                    self._peers[other] = _Peer(connection)
            except TimeoutError:
                raise CollectiveError(f"Not all {world} cores had started after {timeout:g} s.") from None
            finally:
                os.unlink(f"{address}-{ordinal}")

    def _dial(self, path: str, deadline: float) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        while connection.connect_ex(path):
            if time.monotonic() > deadline:
                connection.close()
                raise TimeoutError
            time.sleep(0.01)
        connection.sendall(_NUMBER.pack(self._ordinal))
        return connection

    def exchange(self, members: Sequence[int], message: Any) -> list[Any]:
        """Send a message to the members, and return each one's, in their order. Raises Absent."""
        peers = {member: self._peers[member] for member in members if member != self._ordinal}
        messages, data = {self._ordinal: message}, pickle.dumps(message)
        for peer in peers.values():
            peer.queue(data)
        deadline = time.monotonic() + self._timeout
        while True:
            for member, peer in peers.items():
                peer.send()
                if member not in messages and (received := peer.receive()) is not None:
                    messages[member] = received
            if gone := [(member, one) for member, one in messages.items() if isinstance(one, Farewell)]:
                # A core that left by itself is the cause, and one whose collective failed is an effect.
                raise Absent(*min(gone, key=lambda item: item[1].failed))
            late = [member for member, peer in peers.items() if member not in messages or peer.sending]
            if not late:
                return [messages[member] for member in members]
            if not _wait([peers[member] for member in late if member not in messages], list(peers.values()), deadline):
                raise Absent(late[0], Farewell(f"had not joined it after {self._timeout:g} s", is_healthy=True))

    def close(self, farewell: Farewell) -> None:
        """Leave, and tell whoever waits for this core from now on why it will not come."""
        peers, self._peers = list(self._peers.values()), {}
        for peer in peers:
            peer.queue(pickle.dumps(farewell))
        deadline = time.monotonic() + _FAREWELL_TIMEOUT
        while any(peer.sending for peer in peers) and _wait([], peers, deadline):
            for peer in peers:
                peer.send()
        for peer in peers:
            peer.close()


def _wait(awaited: list[_Peer], peers: list[_Peer], deadline: float) -> bool:
    """Wait until an awaited peer has something to read, or a peer can take more. False once the deadline has passed."""
    poll = select.poll()
    for peer in peers:
        if events := select.POLLIN * (peer in awaited) | select.POLLOUT * peer.sending:
            poll.register(peer, events)
    return bool(poll.poll(min(max(deadline - time.monotonic(), 0) * 1000, 2**31 - 1)))
